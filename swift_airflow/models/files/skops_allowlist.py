"""The types that a skops file may contain, in addition to those that skops trusts by default.

A file can call any trusted name with arbitrary arguments, so no whole library is trusted:
scikit-learn alone has functions that fetch a URL or unpickle a file.
"""

import importlib
import re

# Containers and numeric functions.
_TRUSTED_NAMES = {
    "builtins.range",
    "collections.OrderedDict",
    "functools.partial",  # skops checks the function inside it as well.
    "lightgbm.basic.Booster",
    "pandas.Interval",
    "pandas._libs.interval.Interval",
    "pandas.StringDtype",
    "scipy.interpolate._bsplines.BSpline",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "sklearn.cluster._bisect_k_means._BisectingTree",
    "sklearn.cluster._kmeans._kmeans_single_elkan",
    "sklearn.cluster._kmeans._kmeans_single_lloyd",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.impute._iterative._ImputerTriplet",
    "sklearn.model_selection._classification_threshold._CurveScorer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
    "xgboost.callback.EarlyStopping",
    "xgboost.callback.EvaluationMonitor",
    "xgboost.callback.LearningRateScheduler",
    "xgboost.core.Booster",
    *(f"catboost.core.CatBoost{task}" for task in ("", "Classifier", "Ranker", "Regressor")),
    *(f"numpy.{name}" for name in ("array", "asarray", "clip", "dtype", "nan_to_num", "round")),
    *(f"numpy.{name}" for name in ("max", "mean", "median", "min", "number", "std", "sum")),
}
# Modules without side effects. Their definitions are trusted, but not the names that they import.
_PURE_MODULES = re.compile(
    r"""sklearn\.(
        _loss\.(_loss|link|loss)
        | ensemble\._hist_gradient_boosting\.(binning|predictor)
        | feature_selection\._(mutual_info|univariate_selection)
        | gaussian_process\.kernels
        | metrics\._(classification|dist_metrics|ranking|regression|scorer)
        | model_selection\._split
        | neighbors\._(ball|kd)_tree
        | neural_network\._stochastic_optimizers
        | utils\._metadata_requests
    )""",
    re.VERBOSE,
)
# Modules whose estimators are trusted.
_ESTIMATOR_MODULES = re.compile(r"(sklearn|category_encoders)(\.\w+)+|(xgboost|lightgbm)\.sklearn")
# Modules whose import has side effects.
_BLOCKED_MODULES = re.compile(r"__|test|\.externals|_build_utils|\.datasets|\.experimental")


def is_trusted_type(name: str) -> bool:
    """Return whether a qualified name is a model component that cannot run arbitrary code."""
    if name in _TRUSTED_NAMES:
        return True
    module, _, attribute = name.rpartition(".")
    if _BLOCKED_MODULES.search(module) or not _ESTIMATOR_MODULES.fullmatch(module):
        return False
    from sklearn.base import BaseEstimator

    definition = getattr(importlib.import_module(module), attribute, None)
    if getattr(definition, "__module__", None) != module:
        return False
    if _PURE_MODULES.fullmatch(module) or name == "sklearn.calibration._CalibratedClassifier":
        return True
    return isinstance(definition, type) and issubclass(definition, BaseEstimator)
