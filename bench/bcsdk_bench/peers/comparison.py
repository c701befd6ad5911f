"""All comparisons of one bundle with its peers, at each thread count."""

import functools
import os
import pickle
from collections.abc import Callable

from bcsdk.bundle.archive import resolve_bundle_path
from bcsdk.errors import UsageError
from bcsdk.loading import load
from bcsdk.runtime.early_exit.cascade import STUDENT
from bcsdk.runtime.model import Model
from bcsdk_bench.baselines.engines import NETWORK_LOADERS
from bcsdk_bench.baselines.pipeline import PipelineSpec
from bcsdk_bench.measurement.affinity import pin_threads
from bcsdk_bench.peers.cache import PeerCache, open_peer_cache
from bcsdk_bench.peers.candidates import CandidateSet, ComparisonSettings, MemberLoader
from bcsdk_bench.peers.images import ImageComparison
from bcsdk_bench.peers.model_files import export_pipeline, load_trained_members
from bcsdk_bench.peers.scores import IMPORTED_NETWORK, Candidate, Measure, PeerReport
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_export.common.threads import limit_threads
from bcsdk_kernels import available_threads


def compare_with_peers(
    target: BenchmarkTarget,
    teacher_path: str | None = None,
    settings: ComparisonSettings | None = None,
) -> PeerReport:
    """Compare `target` with baselines that run its exact pipeline, or that of its teacher.

    The thread count is the one in the target's load options; without one, both 1 and 2 run.
    On CUDA, the only peer is PyTorch, at the thread count of the target's model.
    """
    model = target.model
    if is_cuda := model.options.device == "cuda":
        from bcsdk_bench.peers import cuda  # PyTorch takes seconds to import

        cuda.validate_cuda_target(target)
    source_model = _load_teacher(model, teacher_path) if teacher_path else model
    recipe = _get_recipe(source_model)
    if teacher_path or STUDENT not in model.manifest.decisions:
        report = PeerReport(recipe, STUDENT if teacher_path else model.profile)
    else:
        report = PeerReport(
            "", STUDENT, notes=["The peers run this student. Its targets need --teacher."]
        )
    load_members = functools.cache(functools.partial(load_trained_members, source_model))
    source_path = teacher_path or target.bundle_path
    with open_peer_cache(source_model.digest, target.scratch_directory) as cache:
        spec = _export_cached_pipeline(source_model, source_path, cache, load_members)
        if is_cuda:
            cuda.compare_on_cuda(target, spec, report)
            return report
        settings = settings or ComparisonSettings()
        _compare_on_cpu(
            CandidateSet(target, source_model, spec, load_members, report, settings, cache)
        )
    if teacher_path:
        paths = {Candidate.BCSDK: target.bundle_path, Candidate.TEACHER: teacher_path}
        sizes = {
            key: os.path.getsize(resolve_bundle_path(path)) / 1e6 for key, path in paths.items()
        }
        report.add_scores(Measure.FILE_SIZE, 1, sizes)
    report.scores.sort(key=lambda score: score.thread_count)
    return report


def _get_recipe(model: Model) -> str:
    training = model.manifest.card.training
    is_imported_network = "exported_from" in training and model.manifest.inputs.image
    return IMPORTED_NETWORK if is_imported_network else str(training.get("recipe", ""))


def _export_cached_pipeline(
    model: Model, bundle_path: str, cache: PeerCache, load_members: MemberLoader
) -> PipelineSpec:
    """Skip loading the trained models, which imports their libraries, once they are exported."""
    path = cache.get_path("pipeline", model.rule, ".pickle")
    if path.exists():
        spec: PipelineSpec = pickle.loads(path.read_bytes())
        return spec
    spec = export_pipeline(model, bundle_path, cache.directory, load_members())
    if load_members():  # otherwise a later run may find them
        path.write_bytes(pickle.dumps(spec))
    return spec


def _compare_on_cpu(candidates: CandidateSet) -> None:
    target = candidates.target
    comparisons: list[Callable[[Model], None]] = []
    if target.workload.images:
        comparisons.append(ImageComparison(candidates).run)
    if target.workload.rows:
        from bcsdk_bench.peers.rows import RowComparison  # imports scikit-learn and pandas

        comparisons.append(RowComparison(candidates).run)
    requested = target.load_options.threads
    # In descending order: OpenVINO counts the cores once, and OpenCV's pool only shrinks.
    for thread_count in [requested] if requested else range(min(available_threads(), 2), 0, -1):
        with pin_threads(thread_count), limit_threads(thread_count):
            model = target.load_with_threads(thread_count)
            for run_comparison in comparisons:
                run_comparison(model)
        for load_network in NETWORK_LOADERS.values():
            load_network.cache_clear()


def _load_teacher(student: Model, teacher_path: str) -> Model:
    teacher = load(teacher_path, threads=student.options.threads, profile="exact")
    if student.manifest.name != f"{teacher.manifest.name}-{STUDENT}":
        raise UsageError(
            f"{student.manifest.name} is not a student of {teacher.manifest.name}; --teacher must "
            "be the input bundle of `bcsdk optimize --student-only`"
        )
    return teacher
