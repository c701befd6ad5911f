"""Comparison of a bundle with baseline pipelines, on the same weights, files and threads."""
