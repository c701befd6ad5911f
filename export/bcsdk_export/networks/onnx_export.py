"""Exports a PyTorch module to ONNX."""

import logging
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from bcsdk_export.converters.onnx_cleanup import OPSET, clean_onnx_graph


def to_onnx(module: nn.Module, shape: Sequence[int]) -> bytes:
    """Return a self-contained FP32 graph for batches of uint8 images of `shape` (H, W, C).

    The module is left on the CPU, in evaluation mode.
    """
    module.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    # The tracer treats a batch size of 1 as a constant.
    example = torch.zeros((2, *shape), dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module,
            (example,),
            input_names=["pixels"],
            output_names=["probabilities", "features"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return clean_onnx_graph(program.model)
