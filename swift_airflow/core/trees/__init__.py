"""Tree ensembles over bucket indices, and their prediction and SHAP kernels."""
