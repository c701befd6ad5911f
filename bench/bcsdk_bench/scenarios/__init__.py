"""Measurements of a loaded model. Every timed call starts from the file or the row."""
