"""The errors that model readers raise."""

from swift_airflow.exceptions import ModelError

UNTRAINED_MESSAGE = "The model has no trees. Train it first."
MULTI_TARGET_MESSAGE = "The model has multiple targets. Train and monitor one model per target."


class UnsupportedModelError(ModelError):
    """The model can predict, but has no exact representation as a forest over buckets.

    A surrogate can replace it, which is not true after any other ModelError.
    """

    code = "unsupported_model"


def build_unknown_objective_error(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The link function of the objective {name!r:.80} is unknown. "
        "Upgrade swift-airflow, or train with another objective.",
        code="unknown_objective",
    )


def require_valid(condition: object, reason: str) -> None:
    """Raise a ModelError unless an invariant of every valid model holds.

    :param reason: A clause that describes the violation.
    """
    if not condition:
        raise ModelError(f"The model is corrupt: {reason}.", code="corrupt_model")
