"""The entity sketch, against a direct comparison of the rows."""

import numpy as np

from swift_airflow.core.stats.entity_sketch import EntitySketch

RNG = np.random.default_rng(0)
IDS = RNG.integers(1, 3000, 10_000).astype(np.uint64)
COLUMNS = [RNG.normal(size=3000)[IDS], np.where(IDS % 2, np.nan, -0.0), RNG.normal(size=len(IDS))]


def test_sketches_of_any_split_merge_to_the_sketch_of_all_rows():
    expected = EntitySketch.from_rows(IDS, COLUMNS)
    parts = np.array_split(np.random.default_rng(1).permutation(len(IDS)), [0, 10, 4000])
    actual = EntitySketch.merge_sketches(
        [EntitySketch.from_rows(IDS[rows], [column[rows] for column in COLUMNS]) for rows in parts]
    )
    np.testing.assert_array_equal(actual.id_hashes, expected.id_hashes)
    np.testing.assert_array_equal(actual.value_hashes, expected.value_hashes)


def test_only_changed_values_differ_whatever_their_precision():
    earlier = EntitySketch.from_rows(IDS, COLUMNS)
    columns = [COLUMNS[0].astype(np.float32).astype(float), -COLUMNS[1], COLUMNS[0] + 1]
    later = EntitySketch.from_rows(IDS[:2000], [column[:2000] for column in columns])
    changes = later.find_changes(earlier, np.arange(3))
    assert len(changes) > 100
    assert not changes[:, :2].any()
    assert changes[:, 2].mean() > 0.97
