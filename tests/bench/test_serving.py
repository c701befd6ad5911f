"""`bcsdk bench serve`, and the load generator's detection of incorrect and lost responses."""

import asyncio
import json

import numpy as np

import bcsdk
from bcsdk import wire
from bcsdk_bench.serving.load_generator import (
    LoadGenerator,
    PreparedRequest,
    RequestOutcome,
    RequestStatistics,
)
from support.bundles import write_self_test_bundle
from support.cli import run_cli
from support.server import start_server
from support.tables import WDBC


def test_overload_and_soak_verify_every_response(tmp_path):
    bundle_path = write_self_test_bundle(tmp_path / "color.bcsdk")
    argv = ["--duration", 0.4, "--soak", 0.3, "--rate", 40, "--threads", 1, "--json"]
    report = json.loads(run_cli("bench", "serve", bundle_path, *argv, check=True).stdout)
    assert report["passed"]
    for result in (report["overload"], report["soak"]):
        assert (result["correct"] > 0, result["incorrect"], result["lost"]) == (True, 0, 0)
    assert report["soak"]["correct"] == 12


def test_load_generator_classifies_correct_incorrect_and_lost_responses():
    expected = bcsdk.load("wdbc").predict_proba(WDBC.data[:1])[0]
    body = wire.encode_request({"rows": WDBC.data[:1]}, wire.RequestParameters())
    path = "/v2/models/wdbc/infer"
    requests = [
        PreparedRequest.from_body(path, body, expected.tolist()),
        PreparedRequest.from_body(path, body, np.add(expected, 1e-3).tolist()),
        PreparedRequest.from_body("/v2/models/other/infer", body, expected.tolist()),
    ]

    async def send_requests(port):
        generator = LoadGenerator(port, requests)
        totals = RequestStatistics()
        for _ in requests:
            await generator.send_request(totals)
        generator.close()
        return totals.outcomes

    async def send_to_closing_server():
        server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)
        async with server:
            return await send_requests(server.sockets[0].getsockname()[1])

    with start_server("wdbc") as server:
        outcomes = asyncio.run(send_requests(server.port))
    assert outcomes == {RequestOutcome.CORRECT: 1, RequestOutcome.INCORRECT: 2}
    assert asyncio.run(send_to_closing_server()) == {RequestOutcome.LOST: 3}
