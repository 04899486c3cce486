"""A corrupt model file loads, or raises an error that names it. It never crashes the process."""

import json
import multiprocessing
import pickle
import re
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import skops.io
from sklearn.tree import DecisionTreeRegressor

from swift_airflow import InputError, SWIFTMonitor
from swift_airflow.exceptions import ModelError
from swift_airflow.models.files import subprocess_validation
from swift_airflow.models.files.formats import LOADERS
from swift_airflow.models.readers.exceptions import UnsupportedModelError
from swift_airflow.models.readers.forest_builder import build_model
from swift_airflow.models.readers.registry import read_model
from tests.models.saved_models import X, build_saved_models, corrupt_bytes, load_estimator, y
from tests.support import raises_code

pytestmark = pytest.mark.integration

PATH = "path/to/model"


@pytest.fixture
def fork_validation(monkeypatch):
    """Fork each validation subprocess from a server that has already imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    modules = ["__main__", subprocess_validation.__name__, "lightgbm", "xgboost"]
    context.set_forkserver_preload(modules)

    class ForkedProcess:
        def __init__(self, command, **options):
            file_format, directory, cpu_seconds = command[-3:]
            arguments = (file_format, Path(directory), int(cpu_seconds))
            process = context.Process(target=subprocess_validation._run_validation, args=arguments)
            self.process, self.wait, self.kill = process, process.join, process.kill

        def __enter__(self):
            self.process.start()
            return self

        def __exit__(self, *error_info):
            self.process.join()
            self.returncode = self.process.exitcode

    replacement = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedProcess})
    monkeypatch.setattr(subprocess_validation, "subprocess", replacement)


def assert_rejected(content, allow_pickle=False):
    with raises_code("corrupt_model", ModelError, [PATH]):
        load_estimator(content, PATH, allow_pickle)


def modify_xgboost_array(keys, value):
    """Return an XGBoost file in which the second item of a nested array is replaced."""
    document = json.loads(build_saved_models()["xgboost json, categories"][0])
    array = document["learner"]["gradient_booster"]["model"]
    for key in keys:
        array = array[key]
    array[1] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize("name", build_saved_models())
def test_seeded_corruption(name, request):
    content = build_saved_models()[name][0]
    seeds = range(30 if name.startswith("skops") else 120)
    if name.startswith(("catboost", "pickle")):
        seeds = (0, 3, 5)  # Each starts an interpreter.
    else:
        request.getfixturevalue("fork_validation")
    rejected_count = 0
    for seed in seeds:
        try:
            trees = read_model(load_estimator(corrupt_bytes(content, seed), PATH, name == "pickle"))
        except UnsupportedModelError:
            continue
        except ModelError as error:
            assert PATH in str(error), seed
            rejected_count += 1
        else:
            build_model(trees, [str(index) for index in range(trees.feature_count)])
    assert rejected_count >= len(seeds) // 3


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("trees", 0, "left_children"), 0),
        (("trees", 0, "left_children"), 1),
        (("trees", 0, "right_children"), 10**6),
        (("trees", 0, "parents"), 10**9),
        (("trees", 0, "parents"), 100),
        (("trees", 0, "split_indices"), 4),
        (("trees", 0, "sum_hessian"), float("nan")),
        (("iteration_indptr",), 99),
        (("cats", "sorted_idx"), 99_999),
        (("cats", "feature_segments"), 5),
        (("cats", "enc", 3, "offsets"), 99),
    ],
    ids=str,
)
def test_invalid_xgboost_array_is_never_loaded_by_caller(keys, value, fork_validation, monkeypatch):
    monkeypatch.setitem(LOADERS, "xgboost", lambda content: pytest.fail("The file was loaded."))
    assert_rejected(modify_xgboost_array(keys, value))


def test_xgboost_categorical_split_without_categories_is_rejected():
    content = build_saved_models()["xgboost json"][0]
    assert_rejected(content.replace(b'"split_type":[0,', b'"split_type":[1,', 1))


@pytest.mark.parametrize("count", [b"-5", b"2147483647"])
def test_invalid_xgboost_count_is_rejected_or_has_no_effect(count, fork_validation):
    content, model, _ = build_saved_models()["xgboost json"]
    for match in re.finditer(rb'"(?:num|size)_\w+":"(\d+)"', content):
        modified = content[: match.start(1)] + count + content[match.end(1) :]
        try:
            loaded = load_estimator(modified, PATH, False)
        except ModelError as error:
            assert PATH in str(error)
        else:
            assert (loaded.predict_proba(X) == model.predict_proba(X)).all(), match[0]


def test_xgboost_scalar_tree_with_vector_leaf_size_is_rejected():
    content = build_saved_models()["xgboost json, categories"][0]
    assert_rejected(content.replace(b'"size_leaf_vector":"1"', b'"size_leaf_vector":"3"', 1))


def test_truncated_lightgbm_file_is_rejected(fork_validation):
    content = build_saved_models()["lightgbm, categories"][0]
    # Without only its last line, the file is what LightGBM's command line writes.
    ends = [line.end() for line in re.finditer(b"\n", content.partition(b"end of parameters")[0])]
    for end in [*ends, len(content) - 5]:
        with pytest.raises(ModelError, match=PATH):
            load_estimator(content[:end], PATH, False)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb"is_linear=0", b"is_linear=1"),
        (rb"decision_type=", b"decision_typo="),
        (rb"\nleaf_value=\S+ ", b"\nleaf_value="),
        (rb"\nleft_child=\S+", b"\nleft_child=0"),
        (rb"\nsplit_feature=\S+", b"\nsplit_feature=9"),
        (rb"(?s)Tree=1\n.*?(?=Tree=2)", b""),
    ],
)
def test_malformed_lightgbm_tree_is_rejected(pattern, replacement, fork_validation):
    assert_rejected(re.sub(pattern, replacement, build_saved_models()["lightgbm"][0], count=1))


def test_cyclic_sklearn_tree_is_rejected_before_prediction():
    model = DecisionTreeRegressor(max_depth=3).fit(X, y)
    model.tree_.children_left[1] = 1
    assert_rejected(skops.io.dumps(model))
    assert_rejected(pickle.dumps(model), allow_pickle=True)


def test_pickle_that_crashes_library_is_rejected():
    content = pickle.dumps(build_saved_models()["xgboost json"][1].get_booster())
    offset = re.search(rb"parents\[\$l#L.{12}", content, re.DOTALL).end()  # Of parents[1].
    content = content[:offset] + b"\x7f\xff\xff\x00" + content[offset + 4 :]
    assert_rejected(content, allow_pickle=True)


def test_blocked_subprocess_times_out(monkeypatch):
    class BlockingObject:
        def __reduce__(self):
            return time.sleep, (60,)

    monkeypatch.setattr(subprocess_validation, "_TIMEOUT_PER_CPU_SECOND", 0.02)
    assert_rejected(pickle.dumps(BlockingObject()), allow_pickle=True)


@pytest.mark.parametrize(
    ("original", "replacement", "column"),
    [(b"x1 x2", b"x1 y2", "y2"), (b'["a", "b", "c", "d", "e", "f"]', b"[6, 7]", "x3")],
)
def test_mismatch_with_data_names_model_file(original, replacement, column, tmp_path):
    content, _, frame = build_saved_models()["lightgbm, categories"]
    path = tmp_path / "model.txt"
    path.write_bytes(content.replace(original, replacement))
    with pytest.raises(InputError, match=f"'{column}'.*{path}"):
        SWIFTMonitor(path).fit(frame)
