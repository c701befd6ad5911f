"""Parsing the TOML spec of `bcsdk export`."""

import json
import random
import re
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import fields

from bcsdk.errors import UsageError
from bcsdk_export.common.config import ConfigError, parse_toml
from bcsdk_export.importers.preprocessing import create_preprocessing_stages
from bcsdk_export.importers.spec import (
    REMEDIES,
    ExportSpec,
    ImageSection,
    MemberSection,
    TableSection,
    ThresholdsSection,
    convert_section,
    resolve_members,
)

ROOT = Path(__file__).parents[3]
EXAMPLE_SPECS = [path.read_bytes() for path in sorted(ROOT.glob("examples/own-models/*.toml"))]
SECTION_TYPES = (ExportSpec, ImageSection, TableSection, MemberSection, ThresholdsSection)
KEYS = sorted({field.encode_name for section in SECTION_TYPES for field in fields(section)})
TOML_VALUES = [
    *("nan", "inf", "-1", "0", "0.5", "1e400", "9" * 5000, "true", "1979-05-27", "[]", "[[]]"),
    *("{}", "[0, 0]", "[nan]", '["a", "a"]', "[{}]", '[{file = "a"}]', "[" * 2000, '{"a`b" = 1}'),
    *('[{kind = "median", radius = 0}]', "[{kind = []}]", '[{kind = "macenko"}]'),
    '{" - at `$" = 1}',
    *map(json.dumps, ("", "rgb", "grey", "wdbc", "a\0b", "../x", "\N{SNOWMAN}" * 2000)),
]


def parse_spec(data):
    return convert_section(parse_toml(data), ExportSpec)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clases = []", "clases is not a known key; did you mean classes?"),
        ("mean = [0.5]", "mean is not a known key; move it under [image]"),
        ("[image]\nclasses = []", "image.classes is not a known key; move it above the first"),
        ("image.shorter_side = 9", "image.shorter_side is not a known key; did you mean shorter?"),
        ('image.channels = "RGB"', "image.channels is not valid (Invalid enum value 'RGB'); write"),
        ("image.std = [0]", "image.std[0] is not valid"),
        ("image.mean = [nan]", "image.mean[0] is not valid"),
        ("[[members]]", "members[0].file is missing; specify the model's path"),
        ("classes = [", "is not valid TOML"),
    ],
)
def test_spec_error_names_key_and_remedy(text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse_spec(text.encode())


def test_step_error_lists_stored_key_names():
    spec = parse_spec(b'image.steps = [{kind = "tissue_mask", level = 1}]')
    with pytest.raises(ConfigError, match=r"tissue_mask takes .*least_tissue"):
        create_preprocessing_stages(spec.image, 64, 64, "member")


def test_every_key_has_remedy():
    assert sorted(REMEDIES) == KEYS


def test_every_key_is_documented():
    page = (ROOT / "docs/reference/config.md").read_text()
    assert [key for key in KEYS if not re.search(rf"[`.]{key}[`.]", page)] == []


def mutate_example_spec(rng):
    lines = rng.choice(EXAMPLE_SPECS).splitlines()
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(lines))
        mutation = rng.random()
        if mutation < 0.75:
            key = ".".join(rng.choices(KEYS, k=rng.choice([1, 1, 2])))
            lines.insert(index + 1, f"{key} = {rng.choice(TOML_VALUES)}".encode())
        elif mutation < 0.9:
            del lines[index]
        else:
            offset = rng.randint(0, len(lines[index]))
            lines[index] = lines[index][:offset] + rng.randbytes(1) + lines[index][offset + 1 :]
    return b"\n".join(lines)


def test_fuzzed_spec_is_accepted_or_error_names_its_key():
    rng = random.Random(0)
    accepted_count = 0
    for _ in range(2000):
        data = mutate_example_spec(rng)
        try:
            spec = parse_spec(data)
            for member in resolve_members(spec, None if spec.members else "m.onnx", Path()):
                if member.image.channels:
                    create_preprocessing_stages(member.image, 64, 64, member.name)
        except UsageError as error:
            assert str(error).startswith(f"{error.key} is ") or error.key.endswith("]")
            if error.key != "the file" and error.problem != "is missing":
                top_level_key = re.match(r"[^.\[]*", error.key)[0]
                assert top_level_key in tomllib.loads(data.decode())
            continue
        accepted_count += 1
        assert set(tomllib.loads(data.decode())) <= {key.encode_name for key in fields(ExportSpec)}
    assert 50 < accepted_count < 1000
