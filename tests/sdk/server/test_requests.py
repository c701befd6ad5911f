"""A seeded fuzz test of the path from a request's bytes to its results."""

import json
import random

import numpy as np
import pytest

import bcsdk
from bcsdk import wire
from bcsdk.server import requests
from bcsdk.server.auth import HttpError
from support.bundles import create_png
from support.tables import WDBC

MUTATION_VALUES = [
    *(None, True, -1, 0, 1, 2, 30, 2**31, 2**64, 1e308, 0.5, "", "\0", "x" * 300, "\ud800"),
    *("image", "pixels", "box", "rows", "prepared:small", "radius_mean", "id", "roi", "path"),
    *("delta-deflate", *wire.DATATYPES.values()),
    *([], [1], [1, 1], [1, 4], [1, 30], [[1], [1, 2]], [2**30] * 8, [1] * 9, ["1"], [None], {}),
]


def iter_json_entries(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node[:4]):
        yield node, key
        if isinstance(child, dict | list):
            yield from iter_json_entries(child)


def mutate_request(generator, body, headers):
    end = int(headers.get(wire.JSON_LENGTH_HEADER, len(body)))
    header, payload = json.loads(body[:end]), body[end:]
    for _ in range(generator.choice([0, 1, 1, 2])):
        node, key = generator.choice(list(iter_json_entries(header)))
        if generator.random() < 0.15 and len(node) > 1:
            del node[key]
        else:
            node[key] = json.loads(json.dumps(generator.choice(MUTATION_VALUES)))
    text = json.dumps(header).encode()
    body = bytearray(text + payload)
    for _ in range(generator.choice([0, 0, 0, 1, 4])):
        start = generator.randrange(len(body))
        body[start : start + generator.choice([1, 1, 4])] = generator.randbytes(
            generator.choice([1, 1, 4])
        )
    length = generator.choice([len(text)] * 20 + [-1, 0, len(body) + 1, "\xb2", "9" * 5000, ""])
    return bytes(body), {wire.JSON_LENGTH_HEADER.encode(): str(length).encode("latin-1")}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_request_is_predicted_or_rejected(color_bundle, iteration_count=6000):
    image_model, table_model = bcsdk.load(color_bundle, threads=1), bcsdk.load("wdbc", threads=1)
    pixels = bcsdk.read_image(create_png(1))[None, :16, :16]
    row = {"name": "rows", "datatype": "FP64", "shape": [1, 30], "data": WDBC.data[:1].tolist()}
    text = {"name": "image", "datatype": "BYTES", "shape": [1], "data": ["iVBORw0KGgo="]}
    outputs = [{"name": "result", "parameters": {"binary_data": True}}]
    seeds = [
        (table_model, (json.dumps({"inputs": [row], "outputs": outputs, "id": "a"}).encode(), {})),
        (image_model, (json.dumps({"inputs": [text]}).encode(), {})),
    ] + [
        (model, wire.encode_request(tensors, wire.RequestParameters(placement="auto"), pack))
        for model, tensors, pack in [
            (table_model, {"rows": WDBC.data[:2]}, False),
            (table_model, dict(zip(table_model.columns, WDBC.data[:1].T, strict=True)), False),
            (
                image_model,
                {"image": wire.to_bytes_tensor([create_png(1)]), "box": np.array([[1, 1, 9, 9]])},
                False,
            ),
            (image_model, {"pixels": pixels}, True),
            (image_model, {"pixels": pixels}, False),
            (image_model, {"prepared:small": pixels}, True),
        ]
    ]
    parsers = {model: requests.TensorParser(model) for model in (image_model, table_model)}
    generator, predicted_count = random.Random(0), 0
    for _ in range(iteration_count):
        model, seed = generator.choice(seeds)
        try:
            tensors = requests.decode_body(*mutate_request(generator, *seed), 1 << 20).inputs
            parsers[model].predict_single_row(tensors)
            cases = parsers[model].parse_cases(tensors)
        except bcsdk.InputError, HttpError:
            continue
        assert all(image.path is None for image in cases.images.values())
        assert len(list(model.predict_batch(cases))) == len(requests.hash_cases(tensors, b"key"))
        predicted_count += 1
    assert iteration_count / 20 < predicted_count < iteration_count / 2
