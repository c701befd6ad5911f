"""The `attention-ensemble` recipe."""
