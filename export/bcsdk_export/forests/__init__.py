"""Compile LightGBM, XGBoost and scikit-learn tree models for `bcsdk_kernels.forest.Forest`."""

from bcsdk_export.forests.compiler import compile_forest
from bcsdk_export.forests.frontends import to_treelite

__all__ = ["compile_forest", "to_treelite"]
