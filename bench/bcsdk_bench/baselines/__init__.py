"""A bundle's pipeline, implemented with other libraries.

`stages` implements each stage kind once, on top of a `Backend`: `ReferenceBackend` or
`OptimizedBackend`. No module here imports bcsdk or its kernels, and a library is imported only when
a stage needs it, so a baseline's cold start includes only its own imports. A baseline subprocess
inherits the telemetry opt-out variables from the benchmark.
"""
