"""Conversion of trained models to the file formats of a bundle."""
