"""Trained models, each of which becomes one file of a bundle.

The converters are imported on use, because `bcsdk evaluate` runs without ONNX and scikit-learn.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

import numpy as np
from msgspec.structs import replace

from bcsdk.engines.base import RuntimeOptions
from bcsdk.stages import BuildContext, FileStage, Network, Stage, StageFunction, TreeEnsemble
from bcsdk.types import Array
from bcsdk_export.common.threads import get_thread_limit

type Names = tuple[str, ...]
type Library = Literal["LightGBM", "XGBoost", "scikit-learn", "PyTorch"]


class Member(Protocol):
    """A model that can be written to a bundle. Subclass it to inherit the defaults."""

    @property
    def library(self) -> Library | None:
        """The library that trained the model, or None if it was not trained by a recipe."""
        return None

    @property
    def keeps_training_points(self) -> bool:
        """Whether the file contains training rows, such as support vectors."""
        return False

    @property
    def is_external_graph(self) -> bool:
        """Whether another tool wrote the graph, so that an engine may lack its operators."""
        return False

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> FileStage:
        """Return the stage that runs the file."""

    def serialize(self) -> bytes:
        """Return the content of the file."""

    def build_reference(self, stage: Stage) -> StageFunction:
        """Return the function of `stage`, computed by the library that trained the model."""

    def randomize_weights(self) -> None:
        """Perturb any constant initial weights, which an exporter would fold or deduplicate."""
        return


@dataclass(frozen=True)
class TreeMember(Member):
    """A tree classifier with `predict_proba`."""

    model: Any
    library: Library = "scikit-learn"

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> TreeEnsemble:
        return TreeEnsemble(inputs=inputs, outputs=outputs, file=f"{file_stem}.forest")

    def serialize(self) -> bytes:
        from bcsdk_export.forests import compile_forest

        return compile_forest(self.model)

    def build_reference(self, stage: Stage) -> StageFunction:
        return cast(StageFunction, self.model.predict_proba)


@dataclass(frozen=True)
class SklearnMember(Member):
    """scikit-learn classifiers that share one input, as one ONNX graph with an output each.

    With a `transformer`, the classifiers read its output, which is also the graph's first output.
    """

    classifiers: tuple[Any, ...]
    transformer: Any = None
    input_dtype: type = np.float32
    library = "scikit-learn"

    @property
    def keeps_training_points(self) -> bool:
        from bcsdk_export.converters.sklearn import has_training_points

        return any(map(has_training_points, self.classifiers))

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> Network:
        return Network(inputs=inputs, outputs=outputs, file=f"{file_stem}.onnx")

    def serialize(self) -> bytes:
        from bcsdk_export.converters.sklearn import convert_estimators

        return convert_estimators(self.classifiers, self.transformer, self.input_dtype)

    def build_reference(self, stage: Stage) -> StageFunction:
        def run(rows: Array) -> Any:
            rows = np.asarray(rows, np.float64)
            outputs = [] if self.transformer is None else [rows := self.transformer.transform(rows)]
            outputs += [classifier.predict_proba(rows) for classifier in self.classifiers]
            return outputs if len(outputs) > 1 else outputs[0]

        return run


@dataclass(frozen=True)
class PrecompiledMember(Member):
    """A file copied from another bundle. It has no trained model, so it is its own reference."""

    stage: FileStage
    content: bytes
    keeps_training_points: bool = False

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> FileStage:
        return replace(self.stage, inputs=inputs, outputs=outputs)

    def serialize(self) -> bytes:
        return self.content

    def build_reference(self, stage: Stage) -> StageFunction:
        options = RuntimeOptions(get_thread_limit(), "onnxruntime")
        return stage.build(BuildContext(options, lambda _: self.content))
