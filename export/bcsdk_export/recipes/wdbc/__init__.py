"""The `wdbc` recipe."""
