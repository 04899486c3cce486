"""Each clause of the loss rule, on synthetic statistics for which only that clause decides."""

from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pytest

from swift_airflow.core.history import AcceptedChanges, PeriodRecord
from swift_airflow.core.loss.baseline import LossBaseline
from swift_airflow.core.loss.detector import LossDetector
from swift_airflow.core.loss.label_coverage import detect_label_selection_bias
from swift_airflow.core.loss.statistics import METRIC_RULES, LossStatistics
from swift_airflow.core.rows import Segment
from swift_airflow.core.settings import EvaluationSettings

FEATURES = ["a", "b", "steady"]
NAMES = [*FEATURES, *METRIC_RULES]
BASELINE_VALUES = dict.fromkeys(FEATURES, -0.5) | dict.fromkeys(METRIC_RULES, 0.5)
BASELINE_VALUES |= {"loss": 1.0, "bias": 0.0, "rmse": np.nan}
NORTH, SOUTH = Segment("region", "north"), Segment("region", "south")
# Baseline periods deviate by 0.05 in these, for a threshold of about 0.23. The rest are constant.
DEVIATIONS = {"a": 0.05, "b": 0.05}
EVERYTHING = AcceptedChanges(everything=True)


def make_day(
    row_count=1000, label_count=None, class_counts=None, segments=None, broken=(), **changes
):
    """Build statistics that differ from the baseline by `changes`, and by `segments[segment]`.

    By default the loss follows the features slightly, so that it does not fail by itself.
    """
    label_count = label_count or row_count
    values = []
    for group in [changes, *(segments or {}).values()]:
        group = {"loss": sum(group.get(name, 0) for name in FEATURES) / 100} | group
        values.append([BASELINE_VALUES[name] + group.get(name, 0) for name in NAMES])
    return LossStatistics(
        row_count=row_count,
        labelled_row_count=label_count,
        class_counts=np.array(class_counts or [0.7 * label_count, 0.3 * label_count]),
        segments=list(segments or {}),
        values=np.array(values),
        effective_sizes=np.full((len(values), 2), label_count),
        drift_ratios=[3.0 * (name in broken) for name in FEATURES],
    )


def make_periods(count=56, deviations=DEVIATIONS, level=None, **options):
    periods = []
    for index in range(count):
        changes = {
            name: size * (-1) ** (index // 2 if name == "b" else index)
            for name, size in deviations.items()
        }
        for name, offset in (level or {}).items():
            changes[name] = changes.get(name, 0) + offset
        periods.append(make_day(segments={NORTH: changes, SOUTH: changes}, **changes, **options))
    return periods


def set_dates(periods, first_index, step=timedelta(days=1), frequency="daily"):
    starts = [datetime(2027, 1, 1) + step * (first_index + index) for index in range(len(periods))]
    return [
        replace(period, label=start.isoformat(), start=start, frequency=frequency)
        for period, start in zip(periods, starts, strict=True)
    ]


def build_detector(
    periods=None, has_periods=True, is_training_data=False, model="first", **settings
):
    arguments = periods or make_periods(), has_periods, None, None, np.empty(0), is_training_data
    baseline = LossBaseline(1.0, {"auc": 0.5}, None, None, *arguments)
    return LossDetector(baseline, FEATURES, model, EvaluationSettings(**settings))


class Replay:
    """A history that any detector can extend."""

    def __init__(self):
        self.records, self.seeds = [], []

    def add_days(self, detector, days, accept=None):
        """Return each day's detection. `accept` maps a day's index to its acceptance."""
        detections = []
        for index, statistics in enumerate(map(detector.mark_statistics, days)):
            accepted = (accept or {}).get(index, AcceptedChanges())
            detection = detector.detect_degradation(statistics, accepted, self.records, self.seeds)
            self.seeds = self.seeds or detector.select_seeds(self.records, self.seeds)
            self.records.append(
                PeriodRecord(statistics.label, statistics, "", accepted, detection.flags, "")
            )
            detections.append(detection)
        return detections


def replay_days(days, accept=None, **options):
    return Replay().add_days(build_detector(**options), days, accept)


def list_outcomes(detections):
    return [detection.flags.status == "degraded" for detection in detections]


def list_failures(*days, group=0, **options):
    """List the names that fail on the last day."""
    failed = replay_days(days, **options)[-1].failed[group]
    return [name for name, fails in zip(NAMES, failed, strict=True) if fails]


def get_skip_reason(*days, **options):
    return replay_days(days, **options)[-1].flags.skip_reason


def test_attribution_fails_only_above_learned_threshold():
    assert list_failures(make_day(a=0.26)) == ["a"]
    assert list_failures(make_day(a=0.18)) == list_failures(make_day(a=-5)) == []
    assert list_failures(make_day(a=0.15), sensitivity=2) == ["a"]
    assert list_failures(make_day(steady=1), periods=make_periods(4)) == []


def test_noise_that_features_share_counts_only_if_the_others_show_it():
    periods = make_periods(deviations={"a": 0.05, "steady": 0.05})
    assert list_failures(make_day(a=0.18), periods=periods) == ["a"]
    assert list_failures(make_day(a=0.18, steady=0.1), periods=periods) == []


def test_minimum_threshold_is_three_percent_and_higher_for_folds():
    assert list_failures(make_day(steady=0.035)) == ["steady"]
    assert list_failures(make_day(steady=0.025)) == []
    assert list_failures(make_day(steady=0.035), has_periods=False) == []


def test_small_day_widens_threshold_and_large_day_narrows_it_only_for_folds():
    assert list_failures(make_day(row_count=250, a=0.35)) == []
    assert list_failures(make_day(row_count=16_000, a=0.15)) == []
    assert list_failures(make_day(row_count=16_000, a=0.15), has_periods=False) == ["a"]


def test_newly_broken_feature_has_lower_threshold():
    assert list_failures(make_day(a=0.1, broken=["a"])) == ["a"]
    assert list_failures(make_day(a=0.02, broken=["a"])) == []
    assert list_failures(make_day(broken=["a"]), make_day(a=0.1, broken=["a"])) == []


def test_attributions_pass_if_they_offset_each_other_or_the_loss_is_no_higher():
    assert list_failures(make_day(a=0.6, b=-0.7)) == []
    assert list_failures(make_day(a=0.3, b=-0.2, loss=-0.1)) == []
    assert list_failures(make_day(a=0.3, b=-0.2, loss=0.05)) == ["a"]
    assert list_failures(make_day(a=0.3, loss=-0.1)) == ["a"]


def test_side_effect_of_large_fault_is_not_reported():
    assert list_failures(make_day(a=6, steady=0.5)) == ["a"]
    assert list_failures(make_day(a=0.5, steady=0.2)) == ["a"]
    assert list_failures(make_day(a=3, steady=0.5)) == ["a", "steady"]
    assert list_failures(make_day(a=3, steady=0.5, broken=["a"])) == ["a"]
    assert list_failures(make_day(a=3, steady=0.1, broken=["steady"])) == ["a", "steady"]


def test_failed_metric_names_feature_below_its_threshold():
    assert list_failures(make_day(a=0.15, auc=-0.1)) == ["a", "auc"]
    assert list_failures(make_day(a=0.08, auc=-0.1)) == ["auc"]


def test_new_fault_is_first_and_not_masked_by_larger_open_one():
    old, both = make_day(a=6, steady=0.1), make_day(a=6, steady=0.1, b=0.4)
    detections = replay_days([*[old] * 5, both, both])
    assert [item.flags.columns for item in detections[4:]] == [["a"], ["b", "a"], ["a", "b"]]
    assert detections[5].is_new[0, :3].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("name", "min_change", "is_two_sided"),
    [
        ("loss", 0.1, False),
        ("auc", -0.02, False),
        ("average_precision", -0.05, False),
        ("calibration_error", 0.075, False),
        ("accuracy", -0.02, False),
        ("precision", -0.05, False),
        ("recall", -0.05, False),
        ("flag_rate", 0.125, True),
        ("mae", 0.05, False),
        ("bias", 0.075, True),
    ],
)
def test_each_metric_fails_above_minimum_and_learned_thresholds(name, min_change, is_two_sided):
    assert list_failures(make_day(**{name: 1.1 * min_change})) == [name]
    assert list_failures(make_day(**{name: 0.9 * min_change})) == []
    assert list_failures(make_day(**{name: -1.1 * min_change})) == [name] * is_two_sided
    assert list_failures(make_day(**{name: 2 * min_change}), ignore=[name]) == []
    noisy = make_periods(deviations={name: min_change})
    assert list_failures(make_day(**{name: 3 * min_change}), periods=noisy) == []
    assert list_failures(make_day(**{name: 6.5 * min_change}), periods=noisy) == [name]


def test_metric_limits_apply_regardless_of_baseline():
    assert list_failures(make_day(), metric_limits={"auc": 0.6, "mae": 0.4}) == ["auc", "mae"]
    assert list_failures(make_day(), metric_limits={"auc": 0.4, "mae": 0.6, "bias": 0.01}) == []
    assert list_failures(make_day(bias=-0.02), metric_limits={"bias": 0.01}) == ["bias"]


def test_ignore_and_loss_limits_override_feature_and_metrics_it_affects():
    fault = make_day(a=1, loss=1, auc=-0.2)
    assert list_failures(fault) == list_failures(fault, limits={"a": 1.5}) == ["a", "loss", "auc"]
    assert list_failures(fault, ignore=["a"]) == list_failures(fault, loss_limits={"a": 1.5}) == []
    assert list_failures(fault, ignore=["b"]) == ["a", "loss", "auc"]
    assert list_failures(make_day(a=0.02, b=-0.1), loss_limits={"a": 0.005}) == ["a"]
    assert list_failures(make_day(segments={NORTH: {"a": 1}}), group=1, loss_limits={"a": 2}) == []


def test_broken_feature_with_lower_attribution_fails_if_metrics_fail():
    assert list_failures(make_day(a=-0.2, auc=-0.1, broken=["a"])) == ["a", "auc"]
    assert list_failures(make_day(a=-0.2, broken=["a"])) == []


def test_persistent_fault_fails_every_day_until_repaired():
    days = [make_day(a=0.3, loss=0.05), make_day(a=0.19, loss=0.05)] * 35
    assert list_outcomes(replay_days([*days, make_day(), make_day()])) == [True] * 70 + [False] * 2


def test_small_lasting_change_fails_although_no_single_day_does():
    periods = make_periods(deviations=DEVIATIONS | {"loss": 0.1})
    days = [*[make_day()] * 6, *[make_day(a=0.18, loss=0.18)] * 30, make_day()]
    detections = replay_days(days, periods=periods)
    assert list_outcomes(detections) == [False] * 10 + [True] * 26 + [False]
    assert detections[-2].flags.is_gradual
    assert detections[-1].comparison.forecasts[0, 0] == pytest.approx(-0.5, abs=0.02)
    assert list_failures(*[make_day(a=0.18)] * 7, periods=periods) == []
    assert list_failures(*[make_day(a=0.18, b=-0.18, loss=0.18)] * 7, periods=periods) == []
    assert list_failures(*[make_day(steady=0.029, loss=0.09)] * 7, periods=periods) == []


def test_acceptance_resets_level_and_covers_only_the_change_that_was_seen():
    accept = {0: AcceptedChanges(features=("a",))}
    changed = make_day(a=1, loss=1, steady=0.05)
    assert not any(list_outcomes(replay_days([changed] * 20, accept=accept)))
    assert list_failures(make_day(a=1, b=1), make_day(a=1, b=1), accept=accept) == ["b"]
    assert list_failures(changed, make_day(a=1.5, loss=1.05), accept=accept) == ["a"]
    assert list_failures(make_day(), make_day(a=0.26), accept=accept) == ["a"]
    both = make_day(a=1, b=1, auc=-0.2)
    assert list_failures(both, both, accept={0: EVERYTHING}) == []


def test_special_period_has_higher_thresholds_and_is_not_learned():
    days = set_dates([make_day(a=0.6), make_day(a=0.26)], 0)
    assert list_outcomes(replay_days(days, special_periods={"2027-01-01": "sale"})) == [False, True]


FAULT = {"a": 0.5, "loss": 0.5}
OTHER_LEVEL = {"a": 0.4, "b": -0.3, "loss": 0.3}


def test_new_model_has_its_own_level():
    replay = Replay()
    replay.add_days(build_detector(set_dates(make_periods(), -56)), set_dates(make_periods(20), 0))
    second = build_detector(set_dates(make_periods(14, level=OTHER_LEVEL), 6), model="second")
    days = [*make_periods(4, level=OTHER_LEVEL), make_day(a=0.75, b=-0.3, loss=0.35)]
    assert list_outcomes(replay.add_days(second, set_dates(days, 20))) == [False] * 4 + [True]


@pytest.mark.parametrize("is_dated", [True, False])
@pytest.mark.parametrize("is_training_data", [False, True])
def test_refits_on_failed_periods_keep_fault_open_until_repair(is_dated, is_training_data):
    set_labels = set_dates if is_dated else lambda periods, _: periods
    timeline = make_periods(14) + make_periods(35, level=FAULT) + make_periods(3)
    replay = Replay()
    outcomes = []
    for start in range(14, len(timeline), 7):
        reference = set_labels(timeline[start - 14 : start], start - 14)
        detector = build_detector(reference, True, is_training_data and start > 14, str(start))
        outcomes += list_outcomes(
            replay.add_days(detector, set_dates(timeline[start : start + 7], start))
        )
    assert outcomes == [True] * 35 + [False] * 3


def test_retrained_model_that_relies_on_other_features_ends_degradation():
    replay = Replay()
    replay.add_days(build_detector(), set_dates(make_periods(14, level=FAULT), 0))
    level = {"a": 0.5, "b": -0.5}
    second = build_detector(set_dates(make_periods(14, level=level), 0), model="second")
    days = set_dates([*make_periods(12, level=level), make_day(a=0.5, b=0, loss=0.5)], 14)
    assert list_outcomes(replay.add_days(second, days)) == [False] * 12 + [True]


@pytest.mark.parametrize("first_index", [-56, -6])
def test_acceptance_survives_refit(first_index):
    timeline = set_dates(make_periods(56) + make_periods(20, level=FAULT), -56)
    replay = Replay()
    replay.add_days(build_detector(timeline[:56]), timeline[56:64], {0: EVERYTHING})
    second = build_detector(timeline[56 + first_index :][:14], model="second")
    worse = set_dates([make_day(a=1, loss=1)], 20)
    assert list_outcomes(replay.add_days(second, timeline[64:] + worse)) == [False] * 12 + [True]


def test_record_of_other_model_keeps_its_verdict_until_it_is_accepted():
    replay = Replay()
    replay.add_days(build_detector(), [make_day(a=0.26)] * 2)
    first, second = replay.records
    compute_failures = partial(build_detector(model="second").compute_failures, replay.seeds)
    assert compute_failures(second, [first]) is second.failures
    first = replace(first, accepted=EVERYTHING)
    first = replace(first, failures=compute_failures(first, []))
    assert (first.failures.status, compute_failures(second, [first]).status) == ("ok", "ok")


def test_hour_is_compared_with_like_hours():
    def make_hours(count, first_index, change=0):
        levels = [2 * ((first_index + index) % 24 == 3) + change for index in range(count)]
        hours = [
            make_day(a=level + 0.05 * (-1) ** (index // 5), loss=level)
            for index, level in enumerate(levels)
        ]
        return set_dates(hours, first_index, timedelta(hours=1), "hourly")

    periods = make_hours(168, -168)
    assert not any(list_outcomes(replay_days(make_hours(24, 0), periods=periods)))
    assert list_failures(*make_hours(1, 5, change=1), periods=periods) == ["a", "loss"]


def test_periods_with_few_positives_are_pooled():
    rare = {"class_counts": [997, 3]}
    periods = make_periods(**rare)
    detections = replay_days([*[make_day(**rare)] * 4, make_day(a=0.3, **rare)], periods=periods)
    assert (detections[-1].comparison.period_counts[0, 0], detections[-1].flags.status) == (4, "ok")
    assert list_failures(
        *[make_day(**rare)] * 4, *[make_day(a=0.3, **rare)] * 3, periods=periods
    ) == ["a"]


def test_segments_have_own_thresholds_and_share_false_alert_budget():
    assert list_failures(make_day(segments={NORTH: {"a": 0.33}}), group=1) == ["a"]
    many = {Segment("region", index): {} for index in range(40)}
    assert list_failures(make_day(segments={NORTH: {"a": 0.33}} | many), group=1) == []


def test_overall_failure_names_segment_only_if_the_others_differ():
    assert list_failures(make_day(a=1, segments={NORTH: {"a": 2}, SOUTH: {}}), group=1) == ["a"]
    everywhere = {NORTH: {"a": 0.35}, SOUTH: {"a": 0.25}}
    assert list_failures(make_day(a=0.3, segments=everywhere), group=1) == []


def test_side_effects_of_overall_fault_are_not_named_in_segments():
    segments = {NORTH: {"a": 1, "steady": 0.4}, SOUTH: {"a": 1}}
    assert list_failures(make_day(a=1, broken=["a"], segments=segments), group=1) == []
    own_column = {Segment("steady", 1): {"steady": 2}}
    assert list_failures(make_day(a=1, segments=own_column), group=1) == []
    assert list_failures(make_day(segments=own_column), group=1) == ["steady"]


def test_new_segment_fails_only_on_feature_that_increases_loss():
    new = Segment("region", "moon")
    assert list_failures(make_day(segments={new: {"a": 0.5, "loss": 1}}), group=1) == []
    assert list_failures(make_day(segments={new: {"a": 1.3}}), group=1) == ["a"]


def test_first_days_replace_training_data_as_baseline():
    held_out = make_day(a=0.2, loss=1, auc=-0.1)
    options = {"is_training_data": True}
    assert not any(list_outcomes(replay_days([held_out] * 12, **options)))
    assert list_failures(make_day(a=0.55), **options) == ["a"]
    weak = {"periods": [make_day(a=-2)] * 20} | options
    assert list_failures(make_day(a=-2, b=0.5), **weak) == []
    assert list_failures(make_day(a=-2, b=0.5, broken=["b"]), **weak) == ["b"]
    assert list_failures(make_day(a=-2, b=0.7), **weak) == ["b"]
    assert list_failures(*[held_out] * 5, make_day(a=0.35, loss=1.1, auc=-0.1), **options) == ["a"]


def test_metrics_of_another_decision_threshold_are_not_compared():
    changed = make_day(recall=-0.3, auc=-0.1)
    assert list_failures(replace(changed, decision_threshold=0.9)) == ["auc"]


def test_low_row_count_is_skipped_until_accepted():
    small = make_day(row_count=150)
    assert get_skip_reason(small) == "few rows"
    assert list_failures(make_day(row_count=150, a=9)) == []
    assert (
        get_skip_reason(make_day(row_count=250))
        is get_skip_reason(small, has_periods=False)
        is None
    )
    assert (
        get_skip_reason(small, periods=make_periods(40) + make_periods(16, row_count=200)) is None
    )
    assert get_skip_reason(small, small, accept={0: EVERYTHING}) is None
    assert list_failures(*[make_day(row_count=100, a=1)] * 30, make_day(a=0.3)) == ["a"]


def test_absent_class_is_skipped_unless_absent_in_baseline():
    no_positives = make_day(class_counts=[1000, 0])
    assert get_skip_reason(no_positives) == "one kind"
    rare = make_periods(class_counts=[997, 3])
    assert get_skip_reason(no_positives, periods=rare) is None
    assert get_skip_reason(*[no_positives] * 3, periods=rare) == "one kind"
    some_without = make_periods(40) + make_periods(16, class_counts=[1000, 0])
    assert get_skip_reason(no_positives, periods=some_without) is None
    assert (
        get_skip_reason(make_day(label_count=700, class_counts=[700, 0]), periods=some_without)
        == "one kind"
    )


def test_delayed_labels_exempt_only_metrics_that_depend_on_label_mix():
    changes = {"calibration_error": 0.2, "precision": -0.2, "auc": -0.1}
    delayed = {"label_count": 850, "class_counts": [700, 150]}
    assert list_failures(make_day(**delayed, **changes)) == ["auc"]
    assert len(list_failures(make_day(class_counts=[850, 150], **changes))) == 3
    assert len(list_failures(make_day(label_count=500, **changes))) == 3
    assert list_failures(make_day(**delayed), metric_limits={"precision": 0.9}) == []


def test_regression_with_delayed_labels_exempts_bias(monkeypatch):
    monkeypatch.setitem(BASELINE_VALUES, "rmse", 0.5)
    assert list_failures(make_day(label_count=800, bias=0.3, mae=0.3)) == ["mae"]
    assert list_failures(make_day(label_count=990, bias=0.3, rmse=0.06)) == ["rmse", "bias"]
    assert list_failures(make_day(bias=0.1, rmse=0.04)) == []


def test_label_selection_bias_is_skipped_until_accepted():
    biased = replace(make_day(), has_label_selection_bias=True)
    assert get_skip_reason(biased) == "lopsided"
    assert get_skip_reason(biased, biased, accept={0: EVERYTHING}) is None


def test_random_sparse_labels_are_not_selection_bias():
    rng = np.random.default_rng(0)
    days = [(rng.random((2000, 1)), rng.random(2000) < 0.1) for _ in range(200)]
    assert not any(detect_label_selection_bias(*item, np.empty(0)) for item in days)


def test_label_cutoff_shared_with_reference_is_not_selection_bias():
    rng = np.random.default_rng(0)
    reference_quantiles = np.linspace(0.68, 1, 200)
    for scores in rng.random((200, 1000, 1)):
        assert not detect_label_selection_bias(scores, scores[:, 0] > 0.68, reference_quantiles)
        assert detect_label_selection_bias(scores, scores[:, 0] > 0.85, reference_quantiles)
