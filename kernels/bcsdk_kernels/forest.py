"""Inference for tree ensembles packed by `bcsdk_export.forests.compile_forest`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels import _native
from bcsdk_kernels.cpu import resolve_thread_count


class Forest:
    """A loaded tree ensemble. It is immutable, so threads may call `predict` concurrently.

    Args:
        packed: The bytes that `bcsdk_export.forests.compile_forest` returns.

    Attributes:
        features: The number of values in an input row.
        outputs: The number of values in an output row.

    Raises:
        ValueError: `packed` is corrupt or has an unsupported format version.
    """

    def __init__(self, packed: bytes) -> None:
        self._forest = _native.Forest(bytes(memoryview(packed)))
        self.features: int = self._forest.features
        self.outputs: int = self._forest.outputs

    def predict(self, rows: ArrayLike, threads: int | None = None) -> NDArray[np.float64]:
        """Predict a batch of rows.

        Args:
            rows: Shape (row_count, features), with NaN for a missing value. Contiguous float32
                and float64 arrays are not copied.
            threads: The maximum thread count. The default is `available_threads()`.

        Returns:
            Shape (row_count, outputs). A classifier's outputs are its class probabilities.

        Raises:
            TypeError: `rows` cannot be cast to float64.
            ValueError: `rows` is not numeric or has the wrong shape, or `threads` is less than 1.
        """
        return self._forest.predict(rows, resolve_thread_count(threads))

    def predictor(self, threads: int) -> Callable[[ArrayLike], NDArray[np.float64]]:
        """Bind `predict` to a thread count, which saves about 20% of the latency for one row.

        Args:
            threads: The maximum thread count.

        Returns:
            A function of `rows` that is equivalent to `predict(rows, threads)`.

        Raises:
            ValueError: `threads` is less than 1.
        """
        return self._forest.bind(resolve_thread_count(threads))
