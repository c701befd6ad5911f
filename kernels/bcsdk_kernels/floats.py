"""Conversion of numeric arguments for the floating-point kernels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

type FloatArray = NDArray[np.floating]

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


def to_float_array(name: str, values: ArrayLike) -> FloatArray:
    """Convert the argument `name` to float64 unless it is float32. Masked values become NaN."""
    array = np.asarray(values)
    # asarray drops the mask. An isinstance check would import numpy.ma, which is slow.
    if array is not values and hasattr(values, "filled"):
        array = np.where(np.ma.asarray(values).mask, np.nan, array)
    if array.dtype is _FLOAT64 or array.dtype is _FLOAT32:
        return array
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must contain real numbers; got dtype {array.dtype}")
    return array.astype(_FLOAT32 if array.dtype.type is np.float32 else _FLOAT64, copy=False)
