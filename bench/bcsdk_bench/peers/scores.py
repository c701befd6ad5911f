"""The result of each comparison with a peer, and the performance targets of each recipe."""

from collections.abc import Mapping
from enum import Enum

import msgspec


class Measure(Enum):
    """What a score compares. The values are part of the JSON report, and must not change."""

    LATENCY = "latency"
    THROUGHPUT = "throughput"
    BULK_ROWS = "rows in bulk"
    COLD_START = "cold start"
    COLD_START_NO_EXIT = "cold start, no early exit"
    MEMORY = "peak memory"
    MEMORY_NO_EXIT = "peak memory, no early exit"
    GPU_MEMORY = "GPU memory"
    CSV_TIME = "CSV to CSV"
    CSV_MEMORY = "CSV to CSV, memory"
    FILE_SIZE = "size on disk"


class Candidate(Enum):
    """bcsdk or a peer. The values are part of the JSON report, and must not change."""

    BCSDK = "bcsdk"
    REFERENCE = "paper stack"
    OPTIMIZED = "best stack, FP32"
    OPTIMIZED_INT8 = "best stack, INT8"
    CUDA = "PyTorch, FP16, CUDA graphs"
    SKL2ONNX = "skl2onnx"
    PANDAS = "pandas, ONNX Runtime"
    IMPORTS = "import numpy, onnxruntime"
    TEACHER = "teacher's bundle"


MEASURE_TITLES = {
    Measure.LATENCY: "latency",
    Measure.THROUGHPUT: "throughput",
    Measure.BULK_ROWS: "row throughput",
    Measure.COLD_START: "cold start",
    Measure.COLD_START_NO_EXIT: "cold start, no early exit",
    Measure.MEMORY: "peak memory",
    Measure.MEMORY_NO_EXIT: "peak memory, no early exit",
    Measure.GPU_MEMORY: "GPU memory",
    Measure.CSV_TIME: "CSV to CSV",
    Measure.CSV_MEMORY: "CSV to CSV, memory",
    Measure.FILE_SIZE: "file size",
}
PEER_TITLES = {
    Candidate.REFERENCE: "reference baseline",
    Candidate.OPTIMIZED: "optimized baseline, FP32",
    Candidate.OPTIMIZED_INT8: "optimized baseline, INT8",
    Candidate.CUDA: "PyTorch, FP16, CUDA graphs",
    Candidate.SKL2ONNX: "skl2onnx",
    Candidate.PANDAS: "pandas, ONNX Runtime",
    Candidate.IMPORTS: "import numpy, onnxruntime",
    Candidate.TEACHER: "teacher bundle",
}
_SIZE_MEASURES = {
    Measure.MEMORY,
    Measure.MEMORY_NO_EXIT,
    Measure.GPU_MEMORY,
    Measure.CSV_MEMORY,
    Measure.FILE_SIZE,
}

type _Targets = dict[tuple[Measure, Candidate], float]


def _create_speed_targets(ratio: float, *peers: Candidate) -> _Targets:
    measures = Measure.LATENCY, Measure.THROUGHPUT
    return {(measure, peer): ratio for measure in measures for peer in peers}


IMPORTED_NETWORK = "imported network"  # stands for the recipe of an imported image model
_ENSEMBLES = ("attention-ensemble", "mammo-fusion", "mammo-stack")
_IMAGE_RECIPES = ("histology", "histology-risk", *_ENSEMBLES)
_OPTIMIZED_PEERS = Candidate.OPTIMIZED, Candidate.OPTIMIZED_INT8


def _create_image_targets(recipe: str, speed_ratio: float) -> _Targets:
    """Return the targets of a profile that runs every member."""
    targets = _create_speed_targets(speed_ratio, *_OPTIMIZED_PEERS)
    targets[Measure.COLD_START, Candidate.OPTIMIZED] = 2
    if recipe != IMPORTED_NETWORK:
        targets |= _create_speed_targets(1.3, Candidate.REFERENCE)
        targets |= _create_speed_targets(1, Candidate.CUDA)
    if recipe in _ENSEMBLES:
        targets[Measure.MEMORY, Candidate.OPTIMIZED] = 2
    if recipe == "histology":
        targets |= _create_speed_targets(1.5, Candidate.REFERENCE)
        targets[Measure.THROUGHPUT, Candidate.CUDA] = 2
        targets[Measure.COLD_START, Candidate.REFERENCE] = 5
        targets[Measure.MEMORY, Candidate.REFERENCE] = 4
    return targets


_EXACT_RATIOS = dict.fromkeys(_IMAGE_RECIPES, 1.4) | {"mammo-fusion": 1.3, IMPORTED_NETWORK: 1.3}
_BALANCED_RATIOS = dict.fromkeys(_IMAGE_RECIPES, 2.0) | {IMPORTED_NETWORK: 1.7}
_FAST_RATIOS = dict.fromkeys(_IMAGE_RECIPES, 2.0) | dict.fromkeys(_ENSEMBLES, 3.0)
_FAST_COLD_START_TARGETS: _Targets = {
    (Measure.COLD_START, Candidate.OPTIMIZED): 2,
    (Measure.COLD_START_NO_EXIT, Candidate.OPTIMIZED): 2,
}
# The minimum ratio of the peer's time or memory to bcsdk's on images, by profile and recipe.
IMAGE_TARGET_RATIOS: dict[str, dict[str, _Targets]] = {
    "exact": {name: _create_image_targets(name, ratio) for name, ratio in _EXACT_RATIOS.items()},
    "balanced": {
        name: _create_image_targets(name, ratio) for name, ratio in _BALANCED_RATIOS.items()
    },
    "fast": {
        name: _create_speed_targets(ratio, *_OPTIMIZED_PEERS) | _FAST_COLD_START_TARGETS
        for name, ratio in _FAST_RATIOS.items()
    },
    "student": dict.fromkeys(_ENSEMBLES, _create_speed_targets(5, *_OPTIMIZED_PEERS)),
}
# The same on table rows, which every profile computes alike.
ROW_TARGET_RATIOS: dict[str, _Targets] = {
    "wdbc": {
        (Measure.LATENCY, Candidate.SKL2ONNX): 2,
        (Measure.LATENCY, Candidate.OPTIMIZED): 2,
        (Measure.BULK_ROWS, Candidate.SKL2ONNX): 2,
        (Measure.CSV_TIME, Candidate.PANDAS): 2,
        (Measure.COLD_START, Candidate.IMPORTS): 1 / 1.5,
    },
    "histology-risk": {
        (Measure.LATENCY, Candidate.OPTIMIZED): 2,
        (Measure.BULK_ROWS, Candidate.REFERENCE): 5,
    },
}
# Absolute limits, each reported in the score of one peer.
_LIMITS_MB = {
    ("exact", "wdbc", Measure.CSV_MEMORY, Candidate.PANDAS): 200.0,
    ("exact", "attention-ensemble", Measure.MEMORY, Candidate.REFERENCE): 600.0,
    **{("student", recipe, Measure.MEMORY, Candidate.OPTIMIZED): 200.0 for recipe in _ENSEMBLES},
    **{("student", recipe, Measure.FILE_SIZE, Candidate.TEACHER): 25.0 for recipe in _ENSEMBLES},
}


class PeerScore(
    msgspec.Struct,
    frozen=True,
    rename={
        "thread_count": "threads",
        "target_ratio": "target",
    },
):
    """One measure of bcsdk and of one peer. Lower values are better."""

    measure: Measure
    thread_count: int
    unit: str  # "s" (per case, row or process) or "MB"
    bcsdk_value: float
    peer: Candidate
    peer_value: float
    ratio: float
    max_difference: float | None  # between their probabilities
    target_ratio: float | None
    limit_mb: float | None
    passed: bool | None


class PeerReport(msgspec.Struct):
    """The scores of one bundle. Its `recipe` and `profile` select the targets."""

    recipe: str
    profile: str = "exact"  # "student" for a student that is compared with its teacher
    scores: list[PeerScore] = msgspec.field(default_factory=list)
    notes: list[str] = msgspec.field(default_factory=list)

    def add_scores(
        self,
        measure: Measure,
        thread_count: int,
        values: Mapping[Candidate, float],
        max_differences: Mapping[Candidate, float] | None = None,
        *,
        has_images: bool = True,
    ) -> None:
        """Add a score for each peer in `values`, which must also contain bcsdk's value."""
        targets = IMAGE_TARGET_RATIOS[self.profile] if has_images else ROW_TARGET_RATIOS
        peer_values = dict(values)
        value = peer_values.pop(Candidate.BCSDK)
        for peer, peer_value in peer_values.items():
            ratio = peer_value / value
            target = targets.get(self.recipe, {}).get((measure, peer))
            limit_mb = _LIMITS_MB.get((self.profile, self.recipe, measure, peer))
            self.scores.append(
                PeerScore(
                    measure,
                    thread_count,
                    unit="MB" if measure in _SIZE_MEASURES else "s",
                    bcsdk_value=value,
                    peer=peer,
                    peer_value=peer_value,
                    ratio=ratio,
                    max_difference=(max_differences or {}).get(peer),
                    target_ratio=target,
                    limit_mb=limit_mb,
                    passed=ratio >= target if target else value < limit_mb if limit_mb else None,
                )
            )

    def add_notes(self, *notes: str) -> None:
        """Append the notes that the report does not have yet."""
        self.notes += [note for note in notes if note not in self.notes]
