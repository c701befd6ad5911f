"""A model between training and export: its stages, and the trained members that they run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bcsdk.bundle.input_spec import InputSpec
from bcsdk.bundle.manifest import FORMAT_VERSION, Decision, Manifest, ModelCard
from bcsdk.inputs.batch import CaseBatch
from bcsdk.stages import FileStage, Stage, StageFunction
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.converters.members import Member
from bcsdk_export.data.images import ImageSet
from bcsdk_export.metrics.predictions import EvaluationData

RESEARCH_ONLY = "Research use only; not a medical device."


@dataclass
class BundleBuilder:
    """Collects the stages, members and decisions of a bundle."""

    name: str
    classes: tuple[str, ...]
    malignant: tuple[str, ...]
    inputs: InputSpec
    stages: list[Any] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)  # by file name
    decisions: dict[str, Decision] = field(default_factory=dict)  # by rule, the default first
    version: str = "1"

    def add_stages(self, *stages: Stage) -> str:
        """Append `stages`, and return the name of the last one's first output."""
        self.stages.extend(stages)
        return stages[-1].name

    def add_member(self, member: Member, source: str, *outputs: str) -> str:
        """Append the stage that runs `member` on the value `source`, and return `outputs[0]`."""
        stage = member.create_stage(f"members/{outputs[0]}", (source,), outputs)
        self.members[stage.file] = member
        return self.add_stages(stage)

    def get_member(self, stage: Stage) -> Member | None:
        """Return the member that `stage` runs, if any."""
        return self.members.get(stage.file) if isinstance(stage, FileStage) else None

    def build_reference(self, stage: Stage) -> StageFunction:
        """Return the function of `stage`. A member runs in the library that trained it."""
        member = self.get_member(stage)
        return member.build_reference(stage) if member else stage.build(create_training_context())

    def build_manifest(self, card: ModelCard) -> Manifest:
        """Return the manifest, without a self-test or a file list."""
        return Manifest(
            format_version=FORMAT_VERSION,
            name=self.name,
            version="untrained" if card.untrained else self.version,
            classes=self.classes,
            malignant=self.malignant,
            inputs=self.inputs,
            stages=tuple(self.stages),
            decisions=self.decisions,
            card=card,
        )


@dataclass(frozen=True)
class HeldOutPredictions:
    """Predictions by models that were not trained on the patient: the source of every metric."""

    repeats: Sequence[EvaluationData]  # one per repeat of the cross-validation
    test_set: EvaluationData | None = None
    prefix: str = ""  # of their row names in the model card


@dataclass(frozen=True)
class TrainingResult:
    """The output of a recipe or an importer, and the input of `export_bundle`."""

    builder: BundleBuilder
    card: ModelCard
    # Real cases on which the bundle must agree with the trained model. They are not stored.
    parity_cases: CaseBatch
    # Synthetic cases, which are stored. The value of the key `image` is an array.
    self_test_cases: Sequence[dict[str, Any]]
    held_out: HeldOutPredictions | None = None
    # The images of the patients that the card lists. Outlier detection is fitted on them.
    images: ImageSet | None = None
