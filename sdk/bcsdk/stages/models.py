"""Stages that run a trained model."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import field

import bcsdk_kernels
from bcsdk.engines.base import IMAGE_BATCH_SIZES, ROW_BATCH_SIZE
from bcsdk.stages.base import BuildContext, FileStage, StageFunction
from bcsdk.types import Array

LOG_FLOOR = 1e-7  # the minimum probability before taking a logarithm


class Network(FileStage, frozen=True, kw_only=True, tag="network"):
    """An ONNX graph with one input. The stage's outputs are the graph's first outputs, in order.

    Images are passed as (N, H, W, C). With `tiled`, each case is a stack of tiles, and each output
    is the mean over them. `bfloat16`, which only the fast profile sets, needs CPU support.
    """

    tiled: bool = False
    bfloat16: bool = field(default=False, name="half")

    def build(self, context: BuildContext) -> StageFunction:
        session = context.open_session(self.file, self.bfloat16)
        device = context.options.device
        return self.wrap_session(
            session.run, session.input_type, device, session.get_image_batch_size
        )

    def wrap_session(
        self,
        run: Callable[[Array], Sequence[Array]],
        dtype: type | None,
        device: str,
        get_image_batch_size: Callable[[], int] | None = None,
    ) -> StageFunction:
        """Return the stage's function, given a function `run` that executes its graph."""
        output_index = 0 if len(self.outputs) == 1 else slice(len(self.outputs))

        def run_chunks(batch: Array) -> Sequence[Array]:
            size = ROW_BATCH_SIZE if batch.ndim == 2 else IMAGE_BATCH_SIZES[device]
            if batch.ndim > 2 and len(batch) > size and get_image_batch_size:
                size = get_image_batch_size()
            if batch.ndim == 3:
                batch = batch[..., None]
            if len(batch) <= size:
                return run(np.ascontiguousarray(batch, dtype))
            # Recursion would create a reference cycle, and delay freeing a dropped model.
            starts = range(0, len(batch), size)
            chunks = [run(np.ascontiguousarray(batch[i : i + size], dtype)) for i in starts]
            return [np.concatenate(outputs) for outputs in zip(*chunks, strict=True)]

        def run_tiled(cases: list[Array]) -> Any:
            # The tiles of all cases run together, to fill a GPU's batches.
            ends = np.cumsum([len(tiles) for tiles in cases[:-1]], dtype=int)
            return [
                np.stack([tiles.mean(axis=0) for tiles in np.split(output, ends)])
                for output in run_chunks(np.concatenate(cases))
            ][output_index]

        def run_batch(cases: Array | list[Array]) -> Any:
            batch = np.ascontiguousarray(cases, dtype)
            is_single_row = batch.ndim == 2 and len(batch) == 1
            return (run(batch) if is_single_row else run_chunks(batch))[output_index]

        return run_tiled if self.tiled else run_batch


class TreeEnsemble(FileStage, frozen=True, kw_only=True, tag="forest"):
    """A packed tree ensemble."""

    def build(self, context: BuildContext) -> StageFunction:
        # One thread, because batches already run concurrently.
        return bcsdk_kernels.Forest(context.read_file(self.file)).predictor(threads=1)


class LinearEstimator(FileStage, frozen=True, kw_only=True, tag="estimate"):
    """Multinomial logistic regression, with class probabilities for each output.

    The last `log_input_count` inputs are probabilities, whose logarithms are used. The file has
    one row per input column and then the bias, and one column per output and class.
    """

    log_input_count: int = field(default=0, name="logs")

    def build(self, context: BuildContext) -> StageFunction:
        parameters = read_array(context, self.file)
        if parameters.ndim != 2:
            raise ValueError(f"{self.file} must be a matrix of weights and a bias")
        weights = np.ascontiguousarray(parameters[:-1].T)
        bias = parameters[-1]
        linear_count = len(self.inputs) - self.log_input_count
        output_count = len(self.outputs)

        def estimate_probabilities(*inputs: Array) -> Any:
            logs = [np.log(np.maximum(value, LOG_FLOOR)) for value in inputs[linear_count:]]
            rows = np.concatenate([*inputs[:linear_count], *logs], axis=1, dtype=np.float32)
            logits = np.einsum("nd,kd->nk", rows, weights) + bias
            logits = logits.reshape(len(rows), output_count, -1)
            odds = np.exp(logits - logits.max(axis=2, keepdims=True), dtype=np.float64)
            outputs = (odds / odds.sum(axis=2, keepdims=True)).swapaxes(0, 1)
            return outputs if output_count > 1 else outputs[0]

        return estimate_probabilities


def read_npy_file(context: BuildContext, file: str) -> Array:
    """Read an .npy file of the bundle. Raise ValueError if it is corrupt or contains a pickle."""
    stream = io.BytesIO(context.read_file(file))
    try:
        array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # a corrupt header can raise a parser's error or MemoryError
        raise ValueError(f"{file} is not a NumPy array: {error}") from None
    return array


def read_array(context: BuildContext, file: str) -> Array:
    """Read an .npy file as float32. Raise ValueError unless it is a non-empty float array."""
    array = read_npy_file(context, file)
    if array.dtype.kind != "f" or not array.size:
        raise ValueError(f"{file} must contain floating-point numbers")
    return array.astype(np.float32, copy=False)
