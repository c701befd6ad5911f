"""Evaluation and recalibration of a bundle on labeled cases."""
