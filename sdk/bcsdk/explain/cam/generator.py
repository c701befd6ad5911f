"""Run a bundle's networks with their feature maps as outputs, and render the maps of a case."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import Bundle, Decision
from bcsdk.errors import BundleError, validate_choice
from bcsdk.explain.cam.activation import CamHead
from bcsdk.explain.cam.graph_split import CamUnavailableError, load_graph_split
from bcsdk.explain.explanation import ActivationMaps, AttentionMap, NetworkMap, NetworkView
from bcsdk.explain.overlay import (
    ATTENTION_PALETTE,
    EVIDENCE_PALETTE,
    OverlayCanvas,
    average_heatmaps,
)
from bcsdk.explain.report import FileNameAllocator
from bcsdk.runtime.sessions import SessionPool
from bcsdk.stages import BuildContext, LinearEstimator, Network, Select, Stage, StageFunction
from bcsdk.stages.base import import_opencv
from bcsdk.stages.graph import StageValues, select_stages
from bcsdk.types import Array, Box, Region

# The activations and gates from one run of a network, or the reason why there are none.
type ActivationRecord = tuple[Array, list[Array]] | str

_CONSENSUS = "consensus"
_DECIMAL_PLACES = 4


class RegionTracer:
    """Finds the region of the original image that the value `output` shows, if it is an image."""

    def __init__(self, stages: Sequence[Stage], output: str, context: BuildContext) -> None:
        self._output = output
        self._mappers = []
        for stage in select_stages(stages, [output]):
            if not stage.outputs_image:
                raise CamUnavailableError(f"it reads the output of {stage.kind}, not an image")
            self._mappers.append((stage, stage.build_region_mapper(context)))

    def find_regions(self, values: StageValues, box: Region) -> list[Region]:
        """Return the value's region, or one per tile, given the `box` that the model received."""
        regions = {"image": [box]}
        for stage, map_regions in self._mappers:
            inputs = [values[name] for name in stage.inputs]
            input_regions = [regions[name] for name in stage.inputs]
            regions |= dict.fromkeys(stage.outputs, map_regions(inputs, input_regions))
        return regions[self._output]


class _MappedNetwork(NamedTuple):
    name: str  # the member's, or else the stage's
    head: CamHead
    tracer: RegionTracer


class CamGenerator:
    """Maps the evidence for `target_class`, or for malignancy, in each network of `decision`."""

    def __init__(
        self,
        bundle: Bundle,
        decision: Decision,
        sessions: SessionPool,
        target_class: str | None,
        max_side: int,
    ) -> None:
        manifest = bundle.manifest
        if target_class is not None:
            validate_choice("the class", target_class, manifest.classes)
        self._target_name = target_class or " or ".join(manifest.malignant)
        self._target_mask = np.isin(manifest.classes, target_class or manifest.malignant)
        self._sessions = sessions
        self._context = sessions.create_build_context()
        import_opencv(self._context)  # limits its thread count
        self._max_side = max_side
        outputs = [decision.probabilities, *decision.members.values()]
        self._stages = select_stages(manifest.stages, outputs)
        self._consumed_values = {*decision.value_names}.union(*(s.inputs for s in self._stages))
        self._networks: dict[str, _MappedNetwork] = {}  # by stage name
        self._missing_reasons: dict[str, str] = {}

        image_values = {"image"}.union(*(s.outputs for s in self._stages if s.per_case))
        networks = [
            s for s in self._stages if isinstance(s, Network) and s.inputs[0] in image_values
        ]
        member_names: dict[str, str] = {}  # by stage name
        for member, output in decision.members.items():
            member_networks = [s for s in select_stages(manifest.stages, [output]) if s in networks]
            if not member_networks:
                self._missing_reasons[member] = "it is not a network that reads the image"
            elif len(member_networks) == 1:
                member_names.setdefault(member_networks[0].name, member)
        for stage in networks:
            name = member_names.get(stage.name, stage.name)
            try:
                tracer = RegionTracer(self._stages, stage.inputs[0], self._context)
                self._networks[stage.name] = _MappedNetwork(
                    name, self._create_head(bundle, stage), tracer
                )
            except CamUnavailableError as error:
                self._missing_reasons[name] = str(error)

    def build_network(
        self, stage: Stage, on_record: Callable[[ActivationRecord], None]
    ) -> StageFunction | None:
        """Return a function for `stage` that calls `on_record` per run; None if it has no map."""
        if not isinstance(stage, Network) or stage.name not in self._networks:
            return None
        head = self._networks[stage.name].head
        session = self._sessions.open_session(
            stage.file, appended_outputs=head.split.appended_outputs
        )

        def run_graph(batch: Array) -> Sequence[Array]:
            outputs = session.run(batch)
            try:
                on_record((head.compute_activations(outputs), head.get_gates(outputs)))
            except CamUnavailableError as error:
                on_record(str(error))
            return outputs[: len(stage.outputs)]

        return stage.wrap_session(run_graph, session.input_type, self._context.options.device)

    def render_maps(
        self,
        pixels: Array,
        box: Box | None,
        values: StageValues,
        records: dict[str, list[ActivationRecord]],
    ) -> tuple[ActivationMaps, dict[str, bytes]]:
        """Return the maps of one case, and their PNG files by name."""
        height, width = pixels.shape[:2]
        box = box or (0, 0, width, height)
        canvas = OverlayCanvas(pixels, box, self._max_side)
        # Gates are numerous and need no image detail, so they are rendered at a third of the size.
        get_gate_canvas = functools.cache(
            lambda: OverlayCanvas(pixels, box, (self._max_side + 2) // 3)
        )
        names = FileNameAllocator([_CONSENSUS])
        missing_reasons = dict(self._missing_reasons)
        network_maps = {}
        heatmaps = []
        files = {}
        for stage_name, network in self._networks.items():
            if errors := [record for record in records[stage_name] if isinstance(record, str)]:
                missing_reasons[network.name] = errors[0]
                continue
            activations, gates = zip(*records[stage_name], strict=True)
            grids = np.concatenate(activations)
            regions = network.tracer.find_regions(values, box)
            heatmaps.append(canvas.compute_heatmap(grids, regions))
            file_name = f"{names.allocate_name(network.name)}.png"
            files[file_name] = canvas.render_png(heatmaps[-1], EVIDENCE_PALETTE)
            attention_maps = []
            for number, gate in enumerate(map(np.concatenate, zip(*gates, strict=True)), 1):
                gate_name = f"{names.allocate_name(network.name, f'-attention-{number}')}.png"
                attention = AttentionMap(gate_name, float(gate.min()), float(gate.max()))
                midpoint = (attention.min_value + attention.max_value) / 2
                heatmap = canvas.compute_heatmap(gate - midpoint, regions)
                files[gate_name] = get_gate_canvas().render_png(heatmap, ATTENTION_PALETTE)
                attention_maps.append(attention)
            views = [
                NetworkView(
                    region,
                    round(grid.mean().item(), _DECIMAL_PLACES),
                    grid.round(_DECIMAL_PLACES).tolist(),
                )
                for region, grid in zip(regions, grids, strict=True)
            ]
            network_maps[network.name] = NetworkMap(file_name, views, attention_maps)
        consensus_file = next((network.file for network in network_maps.values()), None)
        if len(heatmaps) > 1:
            consensus_file = f"{_CONSENSUS}.png"
            files[consensus_file] = canvas.render_png(average_heatmaps(heatmaps), EVIDENCE_PALETTE)
        maps = ActivationMaps(
            target=self._target_name,
            width=width,
            height=height,
            box=box,
            networks=network_maps,
            consensus=consensus_file,
            missing=missing_reasons,
        )
        return maps, files

    def _create_head(self, bundle: Bundle, network: Network) -> CamHead:
        output_index, to_probabilities = self._find_prediction_output(network)
        split = load_graph_split(bundle, network.file, output_index)
        options = replace(self._context.options, threads=1, engine="onnxruntime", device="cpu")
        try:
            session = options.open_session(split.head_graph)
        except BundleError as error:
            raise CamUnavailableError(f"its network's head does not load alone: {error}") from None
        return CamHead(split, session, output_index, to_probabilities, self._target_mask)

    def _find_prediction_output(self, network: Network) -> tuple[int, Callable[[Array], Array]]:
        """Return the index of the output that is used, and a function from it to probabilities."""
        # For a student that is output 1, its features: a linear estimator replaces its own head.
        index = next(i for i, name in enumerate(network.outputs) if name in self._consumed_values)
        for stage in self._stages:
            if (
                stage.inputs == (network.outputs[index],)
                and isinstance(stage, LinearEstimator if index else Select)
                and len(stage.outputs) == 1
            ):
                return index, stage.build(self._context)
        if index:
            raise CamUnavailableError("its features are the input of a nonlinear model")
        return index, lambda probabilities: probabilities
