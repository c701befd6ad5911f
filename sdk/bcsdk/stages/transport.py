"""The stage that fuses an image model's probability with a risk model's, by optimal transport."""

from typing import Annotated, Literal

from msgspec import Meta, structs

import bcsdk_kernels
from bcsdk.stages.base import BuildContext, Stage, StageFunction
from bcsdk.types import Array, Probability, StrictStruct
from bcsdk_kernels.stages import fuse_risk, shift_prior

type _Prevalence = Annotated[float, Meta(gt=0, lt=1)]
type _PositiveCost = Annotated[float, Meta(gt=0, le=1e6)]


class TransportCost(StrictStruct, frozen=True, kw_only=True):
    """The parameters of `bcsdk_kernels.fusion_plan`."""

    reg: _PositiveCost = 0.15
    blend: Probability | Literal["confidence"] = 0.1
    false_negative: _PositiveCost = 1.8
    false_positive: _PositiveCost = 1.2


class Sinkhorn(Stage, frozen=True, kw_only=True, tag="sinkhorn"):
    """Fuses (benign, malignant) probabilities from an image model and from a risk model.

    The risk is first shifted to the image model's prevalence; otherwise every average record would
    be strong evidence of benign. If one input is missing, the other is returned unchanged.
    """

    accepts_missing = True

    image_prior: _Prevalence
    risk_prior: _Prevalence
    up: Probability
    down: Probability
    cost: TransportCost = TransportCost()

    def __post_init__(self) -> None:
        if len(self.inputs) != 2 or self.down > self.up:
            raise ValueError("sinkhorn needs two inputs (image, risk), and up >= down")

    def compute_plans(self, image: Array, risk: Array) -> Array:
        """Return the (cases, 2, 2) transport plans for the inputs' malignant probabilities."""
        shifted = shift_prior(risk, self.risk_prior, self.image_prior)
        return bcsdk_kernels.fusion_plan(image, shifted, **structs.asdict(self.cost))

    def get_kernel_parameters(self) -> tuple[float, ...]:
        """Return the fields of the C struct `bcsdk_risk_fusion`, in order."""
        cost = self.cost
        blend = (0.0, 1) if cost.blend == "confidence" else (cost.blend, 0)
        costs = cost.false_negative, cost.false_positive
        return cost.reg, *blend, *costs, self.up, self.down, self.image_prior, self.risk_prior

    def build(self, context: BuildContext) -> StageFunction:
        parameters = self.get_kernel_parameters()

        def fuse_probabilities(image: Array | None, risk: Array | None) -> Array | None:
            if image is None or risk is None:
                return risk if image is None else image
            return fuse_risk(image, risk, parameters, context.options.threads)

        return fuse_probabilities
