"""The constants of the drift rule. docs/reference/method.md has the formulas that use them."""

import math

# --- Baseline
# A season and a few weeks of days. Older periods say little about the present.
WINDOW_PERIODS = 128
# The periods that define the current level, and that a report calls usual: four of each weekday.
RECENT_PERIODS = 28
# After more than this many usual spacings between two periods, the earlier level is out of date.
MAX_GAP = 7
# An hour is compared with the same hour of other days, and with its neighbours if there are fewer.
MIN_LIKE_HOURS = 14
# An hour is busy if, on like days, this quantile of its row counts is this multiple of `min_rows`.
BUSY_HOUR_QUANTILE = 0.1
BUSY_HOUR_MULTIPLIER = 2

# --- Deviations
# The level is an exponential moving average, slow enough to expose a fault that grows over days.
SMOOTHING_RATE = 0.05
# A weekday or a month has an effect of its own once it occurred this often.
MIN_PHASE_PERIODS = 3
# The latest run of errors on one side is left out of the scale, up to this many.
ONSET_PERIODS = 8
# That reduces the scale to no less than this, in standard deviations, so that a slow trend passes.
MIN_ONSET_SCALE = 0.07
# A deviation that two baseline periods reached scores at most this, so a recurring event passes.
RECURRING_SCORE = 1.9
# A quantile that is usually the same value jumps when it leaves it, and then scores at most this.
MAX_JUMP_SCORE = 3.5
# The scale is multiplied by 1 + this / period count, as few periods underestimate the variation.
SMALL_SAMPLE_CORRECTION = 6.0
# The variation that is assumed before any is observed, in standard deviations of the column. It
# is divided by the square root of the period count, which gives a new baseline a quiet start.
PRIOR_SCALE = 0.2

# --- Thresholds
# On the root sum of squares of a column's `COMBINED_STATISTIC_COUNT` largest scores.
THRESHOLD = 5.7
COMBINED_STATISTIC_COUNT = 3
# The weight of a statistic that mostly moves with others, or whose errors have heavy tails.
WEAK_WEIGHT = 0.8
# Of the regression, and of the nearest rows. A wrong join moves only these, and their errors have
# light tails.
JOIN_WEIGHTS = (1.3, 1.6)
# A column that failed in the previous period must fall below this fraction of the threshold, so
# that one mild period does not end a fault and enter the baseline.
ONGOING_MULTIPLIER = 0.7
# There are 24 times as many hours as days, and they must not alert 24 times as often.
HOURLY_MULTIPLIER = 1.6
# An event in `special_periods` can change volumes and distributions by this much more.
SPECIAL_PERIOD_MULTIPLIER = 3.0
# The SWIFT score against the baseline, as a fraction of the margin's standard deviation, below
# which a change does not matter to the model.
MIN_EFFECT = 0.01
# A feature's interactions can move the outputs by about as much again as its own score.
INTERACTION_MULTIPLIER = 2

# --- Columns given the others
# Columns that move together can excuse this fraction of a shift. A common fault must still fail.
MAX_EXCUSED_FRACTION = 0.5
# The within-period correlations count as this many periods in the between-period covariance.
CORRELATION_PRIOR_PERIODS = 12
# A column with this fraction of the highest score may be the cause of that score.
SUSPECT_SCORE_FRACTION = 0.4
# Without the cause, the others agree. Ratios that differ by less than this do not tell which it is.
AMBIGUOUS_RATIO = 0.2
# A column whose score is this near to the highest cannot be told from it, so both are named.
AMBIGUOUS_SCORE_FRACTION = 0.95
# Two columns are swapped if exchanging them reduces each one's distance to this fraction.
MAX_SWAP_DISTANCE_RATIO = 0.6

# --- Invariants
# A property is an invariant once it held in this many periods.
MIN_INVARIANT_PERIODS = 14
# With 0 events in n rows, the rate can still be 3 / n; and 3 events can be a coincidence.
RULE_OF_THREE = 3
# A column is no longer "never null" once a gap of at most this fraction of its rows came and went.
MAX_USUAL_GAP = 0.1
# Two weeks of hours show whether a column repeats by nature, as a weekly schedule does.
STALENESS_PERIODS = 336
# A column is stale if its entities change at less than this fraction of their lowest rate so far.
MAX_STALE_UPDATE_RATIO = 0.1
# A value is impossible if it is this many times as far out as any in the baseline.
IMPOSSIBLE_VALUE_FACTOR = 10.0
# As a fraction of the range: by how much a default value, or the upper tail of a column with a
# recurring maximum, may lie outside it.
NEAR_MARGIN = 0.1
# A column is constant within periods, as a holiday flag is, if it was in this fraction of them.
MIN_CONSTANT_FRACTION = 0.7
# A feature follows the date if it does in this fraction of the reference's periods.
MIN_CALENDAR_MATCH_FRACTION = 0.9
# Nulls have no season, so their arcsine fraction may exceed the reference's highest by only this.
MAX_NULL_GROWTH = 0.375

# --- Segments
# A segment is blamed if its effect is this multiple of the other rows', or its score the square.
SEGMENT_CONTRAST = 2.0

# --- Reference
# A reference period is excluded above this multiple of the threshold, as nobody can review it.
SCREENING_MULTIPLIER = 1.5
# An event that recurs in the reference is kept as normal, unless its ratio exceeds this.
OUTAGE_RATIO = 5.0
# A column with more outages than MAX_OUTAGES + MAX_OUTAGE_RATE * periods is erratic by nature.
MAX_OUTAGES = 3
MAX_OUTAGE_RATE = 0.01

# --- Partition
# On the arcsine scale: duplicates may grow from 0% to 6% of the rows.
MIN_DUPLICATE_THRESHOLD = 0.25

# --- Volume, on the logarithm of the row count
# Older weeks are unrepresentative if the volume has a trend.
VOLUME_WEEKS = 16
# A multiple of the 90th percentile of the deviations. It is large because of holidays.
VOLUME_MULTIPLIER = 4.0
# The threshold is at least that of a holiday, and at most that of a collapse.
VOLUME_THRESHOLD_BOUNDS = (math.log(1.5), math.log(5))
# If every period has the same entities, and so the same count.
FIXED_VOLUME_THRESHOLD = math.log(1.05)
