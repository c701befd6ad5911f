"""Configs, checkpoints, progress reporting and thread limits."""
