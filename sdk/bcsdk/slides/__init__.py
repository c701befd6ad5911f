"""Whole slides: detection, reading, tiling, the slide's rule and the output files.

`bcsdk.runtime.slides` runs a model over these parts.
"""
