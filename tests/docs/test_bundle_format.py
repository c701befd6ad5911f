import re
import typing
from pathlib import Path

import pytest
from msgspec.structs import fields

from bcsdk.bundle import input_spec, manifest
from bcsdk.stages import AnyStage, Stage

PAGE = (Path(__file__).parents[2] / "docs/reference/bundle-format.md").read_text()


def list_stored_keys(struct_type):
    return {field.encode_name for field in fields(struct_type)}


def list_code_spans(text):
    return set(re.findall(r"`(\w+)`", text))


def get_section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("stage_type", typing.get_args(AnyStage))
def test_stage_row_lists_exactly_its_fields(stage_type):
    kind = stage_type.__struct_config__.tag
    (cell,) = re.findall(rf"^\| `{kind}` \|([^|]*)\|", get_section("Stages"), re.MULTILINE)
    assert list_code_spans(cell) == list_stored_keys(stage_type) - list_stored_keys(Stage)


@pytest.mark.parametrize(
    ("heading", "struct_type"),
    [
        ("Manifest", manifest.Manifest),
        ("Manifest", manifest.ModelCard),
        ("Inputs", input_spec.ImageInput),
        ("Inputs", input_spec.TableInput),
        ("Inputs", input_spec.Column),
        ("Inputs", input_spec.BinnedMeasurement),
        ("Decisions", manifest.Decision),
        ("Balanced profile", manifest.BalancedProfile),
        ("Fast profile", manifest.FastProfile),
        ("Fast profile", manifest.EarlyExit),
    ],
)
def test_section_lists_every_field(heading, struct_type):
    assert list_stored_keys(struct_type) - list_code_spans(get_section(heading)) == set()
