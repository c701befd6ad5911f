"""Labeled data sets, read with the same readers as at inference time."""
