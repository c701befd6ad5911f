"""The GPU peer. The tests that run it are skipped unless PyTorch finds a GPU."""

import numpy as np
import pytest
import torch
from PIL import Image

from bcsdk.errors import UsageError
from bcsdk.loading import LoadOptions
from bcsdk_bench.baselines.backend import StageSpec
from bcsdk_bench.baselines.cuda_backend import CudaBackend
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend
from bcsdk_bench.peers import cuda
from bcsdk_bench.peers.model_files import export_pipeline
from bcsdk_bench.peers.scores import Measure, PeerReport
from bcsdk_bench.scenarios.target import open_target
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.synthetic import stained_tissue
from support.bundles import write_image_bundle


def test_cuda_peer_requires_images():
    with (
        open_target("wdbc", [], LoadOptions(), 1) as target,
        pytest.raises(UsageError, match="requires images"),
    ):
        cuda.validate_cuda_target(target)


@pytest.mark.parametrize("is_cached", [True, False])
def test_cuda_comparison_scores_cached_models_only(tmp_path, monkeypatch, is_cached):
    """The CPU substitutes for the GPU here."""
    free_bytes = iter([900e6, 800e6, 500e6])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free_bytes), 1000e6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a CPU")
    monkeypatch.setattr(cuda, "CudaBackend", OptimizedBackend)
    bundle_path = str(write_image_bundle(tmp_path / "color.bcsdk"))
    Image.fromarray(stained_tissue(64, 48, 0)).save(image_path := tmp_path / "image.png")
    report = PeerReport("histology")
    with open_target(bundle_path, [str(image_path)], LoadOptions(threads=1), 0.05) as target:
        spec = export_pipeline(target.model, bundle_path, tmp_path, {})
        for stage in spec.stages:
            stage.library = "PyTorch" if is_cached else None
        cuda.compare_on_cuda(target, spec, report)
    if not is_cached:
        assert not report.scores and "is not in the cache" in report.notes[0]
        return
    latency, throughput, memory = report.scores
    assert (latency.measure, latency.target_ratio) == (Measure.LATENCY, 1)
    assert (throughput.measure, throughput.target_ratio) == (Measure.THROUGHPUT, 2)
    assert latency.max_difference < 1e-3
    assert (memory.unit, memory.bcsdk_value, memory.peer_value) == ("MB", 100, 300)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_peer_matches_eager_fp32_at_any_batch_size(tmp_path):
    torch.manual_seed(0)
    network = ImageClassifier(load_backbone("resnet18", False), 2)
    torch.save(network, tmp_path / "network.pt")
    stage = StageSpec(library="PyTorch", path_stem=str(tmp_path / "network"))
    run_network = CudaBackend(1).build_network(stage)
    rng = np.random.default_rng(0)
    for case_count in (1, 3, 35, 4, 1):
        pixels = rng.integers(
            0, rng.integers(9, 256, (case_count, 1, 1, 3)), (case_count, 64, 64, 3)
        )
        pixels = pixels.astype(np.uint8)
        with torch.no_grad():
            expected = network(torch.tensor(pixels))[1].numpy()
        actual = run_network(pixels)[1]
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())
