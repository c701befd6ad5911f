"""The placement "auto": the node tries the first early exits, and sends the other cases."""

import pytest

import bcsdk
from bcsdk.bundle import partition, writer
from bcsdk.bundle.archive import Bundle
from bcsdk.inputs.batch import ImageReference
from support.bundle_edits import rewrite_fast_profile
from support.fault_proxy import start_fault_proxy
from support.server import start_server


@pytest.fixture(scope="module")
def fast_server(fast_bundle):
    with start_server(fast_bundle, profile="fast") as client:
        yield client


@pytest.fixture
def thin_fast_bundle(fast_bundle, tmp_path, monkeypatch):
    """The test networks are small and of similar size, so the limits are set to fit one exit."""
    monkeypatch.setattr(writer, "LARGE_FILE_BYTES", 0)
    with Bundle(fast_bundle) as bundle, open(path := tmp_path / "thin.bcsdk", "wb") as file:
        sizes = {name: entry.size for name, entry in bundle.manifest.files.items()}
        exit_files = {n for s in partition.select_exit_stages(bundle.manifest, 1) for n in s.files}
        fraction = (sum(sizes[name] for name in exit_files) + 1) / sum(sizes.values())
        monkeypatch.setattr(partition, "_MAX_NODE_FRACTION", fraction)
        writer.copy_bundle(bundle, file, thin=True)
    return path


def test_confident_cases_stay_on_node_and_others_get_exact_result(
    fast_bundle, thin_fast_bundle, fast_server, held_out_images
):
    with start_fault_proxy(fast_server.url) as proxy:
        node = bcsdk.load(thin_fast_bundle, threads=1, cloud=proxy.url, placement="auto")
        results = list(node.predict_many(held_out_images))
    assert not node.executor.has_all_networks
    reference_models = {
        "node": bcsdk.load(fast_bundle, threads=1, profile="fast"),
        "cloud": bcsdk.load(fast_bundle, profile="exact"),
    }
    for path, result in zip(held_out_images, results, strict=True):
        expected = reference_models[result.judged].predict(path)
        assert (result.profile, result.label) == (expected.profile, expected.label)
        assert result.probability == pytest.approx(expected.probability, abs=1e-5)
    sent_count = sum(result.judged == "cloud" for result in results)
    assert 0 < sent_count == len(proxy.posts) < len(held_out_images) / 2


def test_server_runs_requested_profile(thin_fast_bundle, fast_server, held_out_images, caplog):
    for options, profile in [({}, "fast"), ({"profile": "exact", "placement": "auto"}, "exact")]:
        node = bcsdk.load(thin_fast_bundle, cloud=fast_server.url, **options)
        result = node.predict(held_out_images[0])
        assert (result.judged, result.profile) == ("cloud", profile)
    assert "auto sends every image" in caplog.text


def test_server_and_split_node_run_exact_by_default(fast_bundle, held_out_images):
    with start_server(fast_bundle) as server:
        node = bcsdk.load(fast_bundle, cloud=server.url)
        result = node.predict(held_out_images[0])
    assert (node.profile, result.judged, result.profile) == ("exact", "cloud", "exact")


@pytest.mark.usefixtures("thin_fast_bundle")  # for its size limit
def test_downscaled_image_is_sent_at_full_resolution(fast_bundle, held_out_images, tmp_path):
    path = rewrite_fast_profile(
        fast_bundle, tmp_path / "edited.bcsdk", downscale_levels={"jpeg": 1}
    )
    fast = bcsdk.load(path, threads=1, profile="fast")
    exact = bcsdk.load(path, threads=1, profile="exact")
    decoder = fast.executor.cascade_runner.decoder
    assert decoder.decode_and_prepare(ImageReference(held_out_images[0]))[1].downscale_levels == 1
    with start_server(path) as server:
        node = bcsdk.load(path, threads=1, cloud=server.url, placement="auto")
        results = list(node.predict_many(held_out_images))
    assert {result.judged for result in results} == {"node", "cloud"}
    for image_path, result in zip(held_out_images, results, strict=True):
        expected = (fast if result.judged == "node" else exact).predict(image_path)
        assert result.probability == pytest.approx(expected.probability, abs=1e-6)
