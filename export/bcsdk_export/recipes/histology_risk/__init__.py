"""The `histology-risk` recipe."""
