import socket
import threading
import time

import pytest
from PIL import Image

from bcsdk_bench.placements.traffic_shaper import start_traffic_shaper
from bcsdk_bench.serving.processes import HOST
from support.bundles import write_image_bundle
from support.tissue import make_tissue_image


def test_shaper_relays_every_byte_with_minimum_delay():
    data = bytes(range(256)) * 400
    with socket.create_server((HOST, 0)) as listener:

        def echo_data():
            with listener.accept()[0] as connection:
                connection.sendall(connection.recv(len(data), socket.MSG_WAITALL))

        threading.Thread(target=echo_data).start()
        with start_traffic_shaper(listener.getsockname()[1], 8, 0.1) as shaper:
            start_time = time.monotonic()
            with socket.create_connection((HOST, shaper.port)) as client:
                client.sendall(data)
                assert client.recv(len(data) + 1, socket.MSG_WAITALL) == data
            assert time.monotonic() - start_time >= 2 * len(data) / 1e6 + 0.1
    assert shaper.uplink.byte_count == shaper.downlink.byte_count == len(data)


def test_each_placement_is_timed_at_each_bandwidth(run_bench, tmp_path):
    Image.fromarray(make_tissue_image(0.5, 0)).save(image_path := tmp_path / "a.png")
    argv = ["placements", write_image_bundle(tmp_path / "a.bcsdk"), image_path, "--threads=1"]
    argv += ["--roi=4,4,40,40", "--mbits=1,100", "--delay-ms=5", "--duration=0.01"]
    exit_status, report = run_bench(*argv, "--json")
    assert exit_status == 0
    results = {(result["mbits"], result["placement"]): result for result in report["results"]}
    assert len(results) == 8
    node, split, cloud = (results[1, placement] for placement in ("node", "split", "cloud"))
    assert 0 == node["bytes_sent"] < split["bytes_sent"] < 2000
    assert cloud["bytes_sent"] == pytest.approx(image_path.stat().st_size + 500, abs=500)
    assert cloud["link_seconds"] > 8 * cloud["bytes_sent"] / 1e6
    assert node["server_seconds"] == 0 < cloud["server_seconds"]
    assert (node["on_node"], split["on_node"], cloud["same_label"]) == (1, 0, 1)
    exit_status, text = run_bench(*argv, "missing.png")
    assert exit_status == 1
    assert "split relative to cloud" in text and "missing.png" in text
