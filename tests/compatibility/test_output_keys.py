"""The keys of JSON outputs, and the headers of CSV outputs."""

import json
from pathlib import Path

import pytest

SNAPSHOT = "output_keys.json"


def list_key_paths(value, prefix=""):
    """Return the dotted path of each key. The items of a list share the list's path."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths |= {prefix + key, *list_key_paths(item, f"{prefix}{key}.")}
    return paths


def test_json_output_has_released_keys(run_command, snapshot_key, expected):
    output = json.loads(run_command(snapshot_key).out)
    explanations = [json.loads(path.read_text()) for path in Path().glob("*/*/explanation.json")]
    assert set(expected) - list_key_paths([output, explanations]) == set()


@pytest.mark.parametrize(
    ("command_line", "expected_header"),
    [
        ("infer fast.bcsdk images -o out.csv", "results.csv"),
        ("evaluate wdbc labelled.csv --cases out.csv", "evaluated.csv"),
    ],
)
def test_csv_header_starts_with_released_columns(run_command, command_line, expected_header):
    run_command(command_line)
    expected = Path(expected_header).read_text().splitlines()[0].split(",")
    actual = Path("out.csv").read_text().splitlines()[0].split(",")
    assert actual[: len(expected)] == expected
