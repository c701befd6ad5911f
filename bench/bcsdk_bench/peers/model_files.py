"""Export of a bundle for the baselines: its stages as specs, and its members as files."""

import hashlib
import os
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from bcsdk.bundle.archive import SHIPPED_BUNDLES, Bundle
from bcsdk.runtime.model import Model
from bcsdk.stages import Stage
from bcsdk.stages.graph import select_stages
from bcsdk_bench.baselines.backend import StageSpec
from bcsdk_bench.baselines.pipeline import PipelineSpec, has_inputs
from bcsdk_export.bundling.model_cache import read_members
from bcsdk_export.common.config import to_config_dict
from bcsdk_export.converters.members import Member, SklearnMember, TreeMember


def load_trained_members(model: Model) -> Mapping[str, Member]:
    """Return the available trained models that the bundle was converted from, by file name."""
    with Bundle(SHIPPED_BUNDLES["wdbc"]) as shipped_bundle:
        is_shipped = shipped_bundle.digest == model.digest
    members = read_members(str(model.manifest.card.training.get("trained_as", model.digest)))
    if not members and is_shipped:
        from bcsdk_export.recipes.wdbc.refit import refit_members

        return refit_members(model)
    return {file: member for file, member in (members or {}).items() if member.library}


def create_stage_spec(stage: Stage, directory: Path, library: str | None = None) -> StageSpec:
    """Describe `stage` without bcsdk's classes. The files of its model belong in `directory`."""
    return StageSpec(
        **to_config_dict(stage),
        kind=stage.kind,
        name=stage.name,
        per_case=stage.per_case,
        accepts_missing=stage.accepts_missing,
        # Names in a bundle are untrusted, so they never become paths.
        path_stem=str(directory / hashlib.sha256(stage.name.encode()).hexdigest()),
        library=library,
    )


def export_pipeline(
    model: Model, bundle_path: str, directory: Path, members: Mapping[str, Member]
) -> PipelineSpec:
    """Return the exact pipeline's spec, and write the model files that `directory` lacks."""
    decision = model.policy.decision
    stage_specs = []
    with Bundle(bundle_path) as bundle:
        for stage in select_stages(model.manifest.stages, decision.value_names):
            member = members.get(stage.files[0]) if stage.files else None
            spec = create_stage_spec(stage, directory, member.library if member else None)
            stage_specs.append(spec)
            if stage.kind == "network":
                if not os.path.exists(f"{spec.path_stem}.onnx"):
                    _write_static_graph(bundle.read_file(spec.file), spec.path_stem)
            elif stage.files and stage.kind != "forest":
                Path(f"{spec.path_stem}.npy").write_bytes(bundle.read_file(spec.file))
            if member:
                _write_trained_model(member, spec.path_stem)
    image_spec = model.manifest.inputs.image
    return PipelineSpec(stage_specs, decision.probabilities, bool(image_spec and image_spec.color))


def restrict_to_inputs(spec: PipelineSpec, input_names: Collection[str]) -> PipelineSpec:
    """Remove the stages that require an input other than `input_names`."""
    available_names = set(input_names)
    stages = []
    for stage in spec.stages:
        if has_inputs(stage, available_names):
            available_names.update(stage.outputs)
            stages.append(stage)
    return replace(spec, stages=stages)


def _write_static_graph(graph: bytes, path_stem: str) -> None:
    from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed  # imports PyTorch

    model = onnx.load_from_string(graph)
    batch_dimension, *case_dimensions = model.graph.input[0].type.tensor_type.shape.dim
    if len(case_dimensions) > 1 and batch_dimension.dim_param:  # only for image inputs
        make_dim_param_fixed(model.graph, batch_dimension.dim_param, 1)
    onnx.save(model, f"{path_stem}.onnx")


def _write_trained_model(member: Any, path_stem: str) -> None:
    """Write only the library's own object, so that loading it imports as little as possible."""
    pickle_path = Path(f"{path_stem}.pickle")
    if isinstance(member, TreeMember):
        pickle_path.write_bytes(pickle.dumps(member.model))
    elif isinstance(member, SklearnMember):
        pickle_path.write_bytes(pickle.dumps((member.transformer, member.classifiers)))
    elif not os.path.exists(f"{path_stem}.pt"):
        import torch

        # The member's conversion to ONNX left it in evaluation mode.
        network = member.network.cpu().to(memory_format=torch.channels_last)
        torch.save(network, f"{path_stem}.pt")
