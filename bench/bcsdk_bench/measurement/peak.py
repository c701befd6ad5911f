"""The CPU's measured multiplication rate, which bounds the speed of a network's layers."""

import functools

from bcsdk_kernels import network


@functools.cache
def measure_peak_rate(int16: bool) -> float:
    """Return the multiply-accumulate operations per second of one core, in INT16 or FP32."""
    return network.measure_peak(int16)


def get_precision_name(int16: bool) -> str:
    """Return "INT16" or "FP32"."""
    return "INT16" if int16 else "FP32"
