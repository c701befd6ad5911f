"""Selects the stages and files that a fog node needs, when a server runs the remaining stages."""

from collections.abc import Iterable

from bcsdk.bundle.manifest import Manifest
from bcsdk.stages import FeatureOutlier, Stage
from bcsdk.stages.graph import select_stages

_MAX_NODE_FRACTION = 1 / 3  # of a bundle's bytes, for the node's early exits


def count_node_exits(manifest: Manifest) -> int:
    """Return how many leading early exits a node evaluates within its size limit."""
    max_bytes = sum(entry.size for entry in manifest.files.values()) * _MAX_NODE_FRACTION
    exit_count = 0
    for number, early_exit in enumerate(manifest.fast.exits if manifest.fast else (), 1):
        files = _collect_files(select_exit_stages(manifest, number)) & manifest.files.keys()
        if sum(manifest.files[name].size for name in files) > max_bytes:
            break
        if not early_exit.disabled:
            exit_count = number
    return exit_count


def select_exit_stages(manifest: Manifest, exit_count: int) -> set[Stage]:
    """Return the stages that the first `exit_count` early exits run."""
    if (fast := manifest.fast) is None:
        return set()
    # An exit's own outlier score replaces those of the decision.
    outlier_scores = [stage.name for stage in manifest.stages if isinstance(stage, FeatureOutlier)]
    decision_inputs = manifest.decisions[fast.rule].value_names
    selected: set[Stage] = set()
    for early_exit in fast.exits[:exit_count]:
        selected.update(
            select_stages(manifest.stages, early_exit.value_names),
            select_stages(
                manifest.stages, decision_inputs, {*early_exit.estimates, *outlier_scores}
            ),
        )
    return selected


def select_table_stages(manifest: Manifest) -> list[Stage]:
    """Return the stages that run for a case that has a row and no image."""
    available = {"table"}
    selected: list[Stage] = []
    for stage in manifest.stages:
        if (any if stage.accepts_missing else all)(name in available for name in stage.inputs):
            available.update(stage.outputs)
            selected.append(stage)
    return selected


def get_node_files(manifest: Manifest) -> set[str]:
    """Return the files that a node needs for its self-test and for the auto placement."""
    stages = [
        *select_exit_stages(manifest, count_node_exits(manifest)),
        *select_table_stages(manifest),
    ]
    return {*manifest.self_test_images, *_collect_files(stages)}


def _collect_files(stages: Iterable[Stage]) -> set[str]:
    return {file for stage in stages for file in stage.files}
