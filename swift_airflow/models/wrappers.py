"""Unwrap scikit-learn's pipelines and meta-estimators into their parts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from swift_airflow.core.trees.objective import Objective
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.exceptions import UNTRAINED_MESSAGE

_MAX_NESTING_DEPTH = 50


@dataclass
class UnwrappedEstimator:
    """A served object and its parts."""

    served: Any  # The outermost object, as the user passed it.
    estimator: Any  # The innermost model, or the first wrapper that holds several.
    steps: list[Any] = field(default_factory=list)  # Feature transformers, in order.
    calibrators: list[Any] = field(default_factory=list)
    target_transformers: list[Any] = field(default_factory=list)  # Innermost first.
    threshold_classifier: Any = None

    @property
    def feature_names(self) -> list[str] | None:
        """The raw column names, if the part that receives them stores them."""
        for attribute in ("feature_names_in_", "feature_names_"):
            names = [str(name) for name in getattr(self._first_part, attribute, ())]
            if names and names != [str(index) for index in range(len(names))]:
                return names
        return None

    @property
    def feature_count(self) -> int | None:
        return getattr(self._first_part, "n_features_in_", None) or None

    @property
    def catboost_categorical_indices(self) -> list[int]:
        """The raw columns that a CatBoost model without steps receives as categories."""
        is_catboost = not self.steps and hasattr(self.estimator, "get_cat_feature_indices")
        return self.estimator.get_cat_feature_indices() if is_catboost else []

    def transform(self, rows: Any) -> Any:
        for step in self.steps:
            rows = step.transform(rows)
        return rows

    @property
    def _first_part(self) -> Any:
        return self.steps[0] if self.steps else self.estimator


def unwrap_estimator(served: Any) -> UnwrappedEstimator:
    """Split a model, in any nesting of scikit-learn's pipelines and wrappers, into its parts."""
    unwrapped = UnwrappedEstimator(served, served)
    for _ in range(_MAX_NESTING_DEPTH):
        try:
            inner = _remove_wrapper(unwrapped)
        except AttributeError as error:  # `fit` sets all the attributes that are read.
            raise ModelError(UNTRAINED_MESSAGE, code="untrained_model") from error
        if inner is None:
            return unwrapped
        unwrapped.estimator = inner
    raise ModelError(f"The model exceeds the limit of {_MAX_NESTING_DEPTH} nested wrappers.")


def get_decision_threshold(unwrapped: UnwrappedEstimator, objective: Objective) -> float | None:
    """Return the threshold that `predict` applies, as a probability of the second class."""
    wrapper = unwrapped.threshold_classifier
    if objective.loss != "log_loss":
        return None
    if wrapper is None:
        # A calibrator classifies by its own probabilities.
        is_catboost = hasattr(unwrapped.estimator, "get_probability_threshold")
        if not is_catboost or unwrapped.calibrators:
            return None
        stored = unwrapped.estimator.get_metadata().get("binclass_probability_threshold")
        return None if stored is None else float(stored)
    if hasattr(wrapper, "best_threshold_"):
        threshold = wrapper.best_threshold_
        # TunedThresholdClassifierCV has no public attribute for its scorer's pos_label.
        positive_label = wrapper._curve_scorer._get_pos_label()
    else:
        threshold = wrapper.threshold
        positive_label = wrapper.pos_label
    if threshold == "auto":
        return 0.5
    if wrapper.response_method == "decision_function":
        threshold = objective.predict(np.array([[threshold]], float))[0, 0]
    is_first_class = positive_label in (objective.classes or [])[:1]
    return float(np.clip(1 - threshold if is_first_class else threshold, 0, 1))


def _remove_wrapper(unwrapped: UnwrappedEstimator) -> Any:
    """Record the outermost remaining wrapper, and return its model. None if there is none."""
    model = unwrapped.estimator
    # Comparing names avoids importing scikit-learn for other libraries' models.
    bases = {base.__name__ for base in type(model).__mro__ if base.__module__.startswith("sklearn")}
    if "Pipeline" in bases:
        unwrapped.steps += [step for _, step in model.steps[:-1] if _is_transformer(step)]
        return model.steps[-1][1]
    if "BaseSearchCV" in bases:
        return model.best_estimator_
    if "FrozenEstimator" in bases:
        return model.estimator
    if "BaseThresholdClassifier" in bases:
        unwrapped.threshold_classifier = unwrapped.threshold_classifier or model
        return getattr(model, "estimator_", model.estimator)
    if "TransformedTargetRegressor" in bases:
        unwrapped.target_transformers.insert(0, model.transformer_)
        return model.regressor_
    if "CalibratedClassifierCV" in bases and len(model.calibrated_classifiers_) == 1:
        unwrapped.calibrators.insert(0, model.calibrated_classifiers_[0])
        return model.calibrated_classifiers_[0].estimator
    if "RFE" in bases:
        unwrapped.steps.append(model)
        return model.estimator_
    return None


def _is_transformer(step: Any) -> bool:
    """Return False for "passthrough", and for a sampler, which only acts in training."""
    return hasattr(step, "transform") and not hasattr(step, "fit_resample")
