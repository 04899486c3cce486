"""The constants of the loss rule. docs/reference/loss.md has the formulas that use them.

The forecast, the window sizes and the multipliers of hours, events and segments are those of drift.
"""

# --- Thresholds, in units of the forecast error's scale
FEATURE_THRESHOLD = 4.0
# The drift checks have established the fault, so only its harm is in question.
BROKEN_FEATURE_THRESHOLD = 0.3
# Metrics follow the labels, so they have longer tails than attributions.
METRIC_THRESHOLD = 5.0
# AUC is a mean of bounded ranks, so its tails are short.
AUC_THRESHOLD = 3.3
# Noise that the features share is removed up to this correlation, as it is only an estimate.
MAX_COMMON_CORRELATION = 0.8
# A smaller damage is negligible, as a fraction of the usual loss.
MIN_DAMAGE = 0.03
# Random folds show sampling noise only, so their minimum thresholds are multiplied by this.
FOLD_MULTIPLIER = 1.5
# A feature is newly broken at this multiple of its highest recent drift, which a season raises.
NEW_DRIFT_MULTIPLIER = 1.4
RECENT_DRIFT_PERIODS = 14

# --- Pooling
# With fewer expected rows of the rarer class, a period's statistics are too skewed to score alone.
MIN_POOLED_POSITIVES = 10
# A lasting change is scored on this many periods, or pools: a week of days.
TREND_PERIODS = 7
# A world that changes slowly must not fail for good, so a trend has higher minimum thresholds.
TREND_DAMAGE_MULTIPLIER = 1.7
TREND_METRIC_MULTIPLIER = 3.0
# Errors of consecutive periods share at least this correlation, through the forecast's level.
MIN_AUTOCORRELATION = 0.15
# A lasting change has ended once the latest period shows less than this fraction of it.
MIN_ONGOING_FRACTION = 0.33

# --- Side effects. A faulty feature changes the others' attributions too.
# A named feature has this fraction of the largest new damage,
MIN_DAMAGE_FRACTION = 0.1
# and has lost this fraction of what the most damaged feature lost of its own loss reduction.
MIN_RELATIVE_LOSS = 0.6
# In a period that fails, a feature with this fraction of its threshold and of the largest damage
# is named too. Beside a broken input, one with less than this fraction of its damage is not.
SUSPECT_FRACTION = 0.5
# In a trend or after a retrain, the sum over all features must show this fraction of a damage.
MIN_NET_FRACTION = 0.5

# --- A reference of training rows
# A feature with this fraction of the total loss reduction is strong,
STRONG_FEATURE_FRACTION = 0.25
# and must retain this fraction of its reduction on new rows.
MIN_RETAINED_FRACTION = 0.5

# --- Labels
# Two ages of labels are alike if they differ by at most this fraction.
AGE_TOLERANCE = 0.25
# Pending positives that are this fraction of the negatives lower AUC by up to half as much.
MAX_CONTAMINATION = 0.03
# The chance of no row of a class where this many are expected is once in 1,000 periods.
MIN_EXPECTED_CLASS_ROWS = 7
# This fraction of a class, or of a regression's labels, is enough to change a metric.
DELAYED_FRACTION = 0.1
# A period with less than this fraction of a quiet period's rows is incomplete.
MIN_ROW_COUNT_RATIO = 0.2
# The labels are biased if a tenth of the predictions has less than this of another's coverage,
MIN_COVERAGE_RATIO = 1 / 3
# by this many standard errors.
MIN_COVERAGE_Z_SCORE = 4

# --- Diagnosis
# Labels are inverted if their correlation with the predictions is this fraction of minus the usual.
MIN_INVERTED_CORRELATION = 0.5
# The world rarely changes the labels' rate or spread by this factor between two periods.
MAX_LABEL_RATIO = 1.8
# The damage is uniform if it deviates from each feature's share by at most this fraction of it,
MAX_UNIFORM_RESIDUAL = 0.3
# unless one feature has this fraction of the loss reduction, as its own fault then looks the same.
MAX_DOMINANT_FRACTION = 0.7
# An input is suspect if it abruptly lost this fraction of its loss reduction.
MIN_SUSPECT_LOSS = 0.4

# --- Segments
# Smaller segments are pooled: their means are noisy, and their values could identify a person.
MIN_SEGMENT_ROWS = 50
# An overall failure is attributed to the segments with this multiple of the others' damage. One
# fault harms segments unequally, so it is higher than for drift.
SEGMENT_CONTRAST = 4.0
