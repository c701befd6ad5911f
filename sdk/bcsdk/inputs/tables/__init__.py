"""Reads CSV files, zip archives and workbooks, and binds their columns to a bundle's by name."""
