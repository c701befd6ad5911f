"""The `mammo-fusion` recipe."""
