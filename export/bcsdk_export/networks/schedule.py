"""The optimizer settings and phases of a training run."""

from typing import Annotated, Literal

import msgspec

from bcsdk_export.common.config import NonNegativeFloat, PositiveFloat, PositiveInt, ProperFraction


class Phase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A number of epochs with one set of learning rates.

    Attention modules and the head use `learning_rate`. The first and second half of the backbone
    use it multiplied by their scale, and a scale of 0 freezes that half.
    """

    epochs: PositiveInt
    learning_rate: PositiveFloat
    early_scale: NonNegativeFloat = msgspec.field(default=1.0, name="early_share")
    late_scale: NonNegativeFloat = msgspec.field(default=1.0, name="late_share")


class Schedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `[training.schedule]` table."""

    phases: Annotated[tuple[Phase, ...], msgspec.Meta(min_length=1)]
    batch_size: Annotated[int, msgspec.Meta(ge=2)] = 16
    optimizer: Literal["adam", "adamw", "sgd"] = "adamw"
    momentum: ProperFraction = 0.9  # SGD's momentum, or Adam's first beta
    weight_decay: NonNegativeFloat = 0.0
    output_l2: NonNegativeFloat = 0.0  # the coefficient of the last layer's L2 penalty
    clip_norm: NonNegativeFloat = 0.0  # 0 disables clipping
    focal_gamma: NonNegativeFloat = 0.0  # 0 is cross-entropy
    balanced: bool = False  # weight classes by their inverse frequency
    diversity: NonNegativeFloat = 0.0  # the coefficient of the members' similarity in the loss
    # "one_cycle" warms up and then anneals to zero, step by step, over each phase.
    decay: Literal["none", "cosine", "plateau", "one_cycle"] = "none"
    decay_epochs: PositiveInt = 10  # the cosine restart period, or the length of a plateau
    # End a phase after this many epochs without a lower validation loss; 0 disables that.
    early_stopping_epochs: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(
        default=0, name="patience"
    )

    @property
    def needs_validation(self) -> bool:
        """Whether training needs a validation set."""
        return bool(self.early_stopping_epochs) or self.decay == "plateau"
