"""Timers, CPU affinity and hardware information that all benchmarks share."""
