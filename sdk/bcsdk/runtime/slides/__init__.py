"""Runs a model over whole slides. `predictor` and `tiles` are imported with the first slide."""
