"""The stage that combines the members' probabilities."""

from bcsdk.stages.base import BuildContext, Stage, StageFunction
from bcsdk.types import Probability
from bcsdk_kernels.fusion import build_member_fusion


class Fuse(Stage, frozen=True, kw_only=True, tag="fuse"):
    """Applies a rule of `bcsdk_kernels.fuse`. The logistic rule on one input is a calibration."""

    accepts_missing = True

    rule: str
    weights: tuple[float, ...] | None = None
    bias: tuple[float, ...] | None = None
    f1: tuple[tuple[float, ...], ...] | None = None
    # The minimum input probability: a forest's exact 0 would override every other member.
    floor: Probability = 0.0

    def build(self, context: BuildContext) -> StageFunction:
        return build_member_fusion(
            self.rule, self.floor, threads=1, weights=self.weights, bias=self.bias, f1=self.f1
        )
