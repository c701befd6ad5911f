"""Converts files, tables and Python objects to validated batches of cases."""
