"""Explanations of predictions: activation maps, SHAP values and the transport plan."""
