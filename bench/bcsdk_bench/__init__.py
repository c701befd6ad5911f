"""Benchmarks of bundles and kernels, alone or compared with other libraries."""
