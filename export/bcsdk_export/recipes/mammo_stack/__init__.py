"""The `mammo-stack` recipe."""
