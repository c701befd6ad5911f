"""Comparison with PyTorch on a GPU, from the image file to the probabilities."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from bcsdk.errors import UsageError
from bcsdk.loading import load_model
from bcsdk_bench.baselines.cuda_backend import MAX_BATCH_SIZE, CudaBackend
from bcsdk_bench.baselines.pipeline import BaselinePipeline, PipelineSpec
from bcsdk_bench.measurement.timing import compute_max_difference, time_calls, time_warm_calls
from bcsdk_bench.peers.images import CasePair, predict_baseline_batch, to_baseline_case
from bcsdk_bench.peers.model_files import restrict_to_inputs
from bcsdk_bench.peers.scores import Candidate, Measure, PeerReport
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.scenarios.workload import vary_paths

_MAX_SAMPLE_SIZE = 32
_BATCHES_PER_WORKER = 4  # amortizes the time to fill and drain the workers
_DURATION_FRACTION = 0.2  # of the target's duration, per candidate and measure
_MAX_ROUND_COUNT = 7


def validate_cuda_target(target: BenchmarkTarget) -> None:
    """Raise UsageError unless `target` has images, and PyTorch can use the GPU."""
    if not target.workload.images:
        raise UsageError("--peers with --device cuda compares networks, and requires images")
    if not torch.cuda.is_available():
        raise UsageError("--peers with --device cuda requires a PyTorch build that can use the GPU")


def compare_on_cuda(target: BenchmarkTarget, spec: PipelineSpec, report: PeerReport) -> None:
    """Add the scores of latency, throughput and GPU memory to `report`."""
    models = [stage for stage in spec.stages if stage.kind in ("network", "forest")]
    if not all(stage.library for stage in models):
        report.add_notes(
            "A trained model of this bundle is not in the cache, so PyTorch cannot run it. "
            "`bcsdk train` caches the trained models of each user's most recent bundles."
        )
        return
    pairs = [(case, to_baseline_case(target.model, case)) for case in target.workload.images]
    # In a batch of the baseline, either all cases have a row or none does.
    sample = ([pair for pair in pairs if pair[1].rows is not None] or pairs)[:_MAX_SAMPLE_SIZE]
    spec = restrict_to_inputs(spec, ["image"] if sample[0][1].rows is None else ["image", "table"])
    thread_count = target.model.options.threads
    worker_count = target.model.worker_count
    bulk_count = _BATCHES_PER_WORKER * worker_count * MAX_BATCH_SIZE
    bulk = list(itertools.islice(itertools.cycle(sample), bulk_count))
    duration_seconds = _DURATION_FRACTION * target.duration_seconds

    # A second model is loaded, because the GPU reports only the total of all allocations.
    initial_mb = _get_used_gpu_mb()
    model = load_model(target.bundle_path, target.load_options)

    def run_model(cases: Sequence[CasePair]) -> object:
        return list(model.predict_many(vary_paths(case for case, _ in cases)))

    actual = [list((model.predict(case).probabilities or {}).values()) for case, _ in sample]
    warm_up_seconds = time_warm_calls({"": functools.partial(run_model, bulk)}, 1)[""]
    model_mb = _get_used_gpu_mb()
    pipeline = BaselinePipeline(
        spec, CudaBackend(thread_count, concurrency=min(worker_count, thread_count))
    )
    with ThreadPoolExecutor(worker_count) as pool:

        def run_peer(cases: Sequence[CasePair]) -> object:
            batches = itertools.batched((case for _, case in cases), MAX_BATCH_SIZE, strict=False)
            return list(pool.map(functools.partial(predict_baseline_batch, pipeline), batches))

        expected = [pipeline.predict(case)[0] for _, case in sample]
        run_peer(bulk[: worker_count * MAX_BATCH_SIZE])
        peer_mb = _get_used_gpu_mb()
        bulk_calls: dict[Candidate, Callable[[], object]] = {
            Candidate.BCSDK: functools.partial(run_model, bulk),
            Candidate.CUDA: functools.partial(run_peer, bulk),
        }
        round_count = min(max(int(duration_seconds / warm_up_seconds), 1), _MAX_ROUND_COUNT)
        bulk_seconds = time_warm_calls(bulk_calls, round_count)
    single_calls: dict[Candidate, Callable[[], object]] = {
        Candidate.BCSDK: lambda: [model.predict(case) for case, _ in sample],
        Candidate.CUDA: lambda: [pipeline.predict(case) for _, case in sample],
    }
    single_seconds = time_calls(single_calls, duration_seconds)

    latencies = {key: seconds / len(sample) for key, seconds in single_seconds.items()}
    differences = {Candidate.CUDA: compute_max_difference(actual, expected)}
    report.add_scores(Measure.LATENCY, thread_count, latencies, differences)
    durations = {key: seconds / len(bulk) for key, seconds in bulk_seconds.items()}
    report.add_scores(Measure.THROUGHPUT, thread_count, durations)
    sizes_mb = {Candidate.BCSDK: model_mb - initial_mb, Candidate.CUDA: peer_mb - model_mb}
    if min(sizes_mb.values()) > 0:  # false if another process freed memory meanwhile
        report.add_scores(Measure.GPU_MEMORY, thread_count, sizes_mb)
    report.add_notes(
        f"On {torch.cuda.get_device_name()}, against PyTorch {torch.__version__}.",
        f"Latency is a mean over {len(sample)} images. Throughput repeats them to {len(bulk)}, "
        f"on {worker_count} decoding threads.",
        "GPU memory is the growth of the device's total, and excludes the CUDA context.",
    )


def _get_used_gpu_mb() -> float:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return (total_bytes - free_bytes) / 1e6
