"""The executor of the plans that `bcsdk.engines.native` compiles.

`Network(plan, threads)` validates a plan, and raises ValueError if it is corrupt. It keeps `plan`
and copies no weights. `run(batch)` returns the outputs, and threads may call it concurrently.
`profile(batch)` runs one case, and returns each layer's kind, multiplication count and seconds.
`measure_peak(int16)` returns the multiplications per second that one core can execute.
"""

from bcsdk_kernels._native import Network, has_fast_int16, measure_peak

__all__ = ["Network", "has_fast_int16", "measure_peak"]
