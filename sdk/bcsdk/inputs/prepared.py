"""Parses cases whose images were preprocessed by a fog node, for split inference."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bcsdk.bundle.manifest import Manifest
from bcsdk.errors import ErrorCode, ErrorMessage, InputError
from bcsdk.images import MAX_PIXELS
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.parser import CaseParser
from bcsdk.stages.base import DYNAMIC, TensorSpec
from bcsdk.stages.graph import get_boundary_values, select_stages
from bcsdk.types import Array


class GraphPartition:
    """The tensors between a rule's per-case stages and its batch stages, under either profile."""

    def __init__(self, manifest: Manifest, rule: str | None = None) -> None:
        self.required_outputs = manifest.get_decision(rule).value_names
        if (fast := manifest.fast) and fast.rule == manifest.resolve_rule(rule):
            self.required_outputs += [name for point in fast.exits for name in point.value_names]
        stages = select_stages(manifest.stages, self.required_outputs)
        specs = {}
        if image := manifest.inputs.image:
            channels = (3,) if image.color else ()
            max_size = MAX_PIXELS * math.prod(channels)
            specs["image"] = TensorSpec(np.dtype(np.uint8), (DYNAMIC, DYNAMIC, *channels), max_size)
        for stage in stages:
            if stage.per_case:
                output_specs = stage.get_output_specs([specs[name] for name in stage.inputs])
                specs.update(zip(stage.outputs, output_specs, strict=False))
        names = get_boundary_values(stages, self.required_outputs)
        self.tensor_specs: dict[str, TensorSpec] = {name: specs[name] for name in names}
        self._parser = CaseParser(manifest.inputs)

    def parse_case(self, tensors: Mapping[str, Array], row: Any = None) -> CaseBatch:
        """Return a batch of one case from untrusted `tensors`, and an optional row or mapping.

        Raise InputError if `tensors` do not match `tensor_specs`.
        """
        if not self.tensor_specs or tensors.keys() != self.tensor_specs.keys():
            names = ", ".join(self.tensor_specs) or "none"
            raise InputError(f"the prepared tensors are {names}; got {len(tensors)} that differ")
        for name, spec in self.tensor_specs.items():
            spec.validate_array(name, tensors[name])
        batch = CaseBatch([None]) if row is None else self._parser.parse_cases([row])
        images = [tensor for tensor in tensors.values() if tensor.dtype == np.uint8]
        if images and all(image.min() == image.max() for image in images):
            # The other checks need the original image.
            batch.errors.setdefault(0, ErrorMessage("the image is blank", ErrorCode.BLANK_IMAGE))
        # An image that `row` names is replaced, and never read.
        return replace(batch, images={0: ImageReference.from_prepared(dict(tensors))})
