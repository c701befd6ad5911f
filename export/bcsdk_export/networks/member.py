"""A trained network as a member of a bundle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from bcsdk.stages import Network, Stage, StageFunction
from bcsdk.types import Array
from bcsdk_export.converters.members import Member, Names
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.onnx_export import to_onnx

_NOISE_SCALE = 0.01


@dataclass(frozen=True)
class TorchMember(Member):
    """Outputs the probabilities and, if the stage names a second output, the pooled features."""

    network: ImageClassifier
    input_shape: tuple[int, ...]  # height, width, channels
    tiled: bool = False
    library = "PyTorch"

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> Network:
        return Network(inputs=inputs, outputs=outputs, file=f"{file_stem}.onnx", tiled=self.tiled)

    def serialize(self) -> bytes:
        return to_onnx(self.network, self.input_shape)

    def build_reference(self, stage: Stage) -> StageFunction:
        """Run on the CPU in FP32, regardless of the device and precision of training."""
        assert isinstance(stage, Network)
        network = self.network.cpu().eval()

        @torch.no_grad()
        def run(pixels: Array) -> Sequence[Array]:
            return [output.numpy() for output in network(torch.tensor(pixels))]

        return stage.wrap_session(run, np.uint8, "cpu")

    @torch.no_grad()
    def randomize_weights(self) -> None:
        for parameter in self.network.parameters():
            fan_in = math.prod(parameter.shape[1:])
            parameter.add_(_NOISE_SCALE * torch.randn_like(parameter) / fan_in**0.5)
