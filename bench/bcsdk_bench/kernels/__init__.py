"""Kernel benchmarks. Each kernel family is a module with a `create_benchmarks` function."""
