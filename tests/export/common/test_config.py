import re

import msgspec
import pytest

from bcsdk import UsageError
from bcsdk.types import StrictStruct
from bcsdk_export.common.config import (
    MAX_CONFIG_BYTES,
    ConfigError,
    FoldCount,
    apply_overrides,
    convert_config,
    load_config,
    to_config_dict,
)


class TileConfig(StrictStruct, frozen=True):
    max_tiles: int = msgspec.field(default=4, name="most_tiles")
    size: int = 32


class MemberConfig(StrictStruct, frozen=True):
    backbone: str
    tiles: TileConfig | None = None


class ExampleConfig(StrictStruct, frozen=True):
    folds: FoldCount = 5
    tiles: TileConfig = TileConfig()
    members: tuple[MemberConfig, ...] = ()


PRESET = ExampleConfig(folds=3, tiles=TileConfig(size=64), members=(MemberConfig("a"),))


def test_load_config_merges_tables_and_replaces_lists(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('tiles.most_tiles = 9\n[[members]]\nbackbone = "b"', "utf-8-sig")
    expected = ExampleConfig(3, TileConfig(max_tiles=9, size=64), (MemberConfig("b"),))
    assert load_config(PRESET, str(path)) == expected
    assert load_config(PRESET, None) is PRESET


def test_to_config_dict_uses_stored_keys_and_includes_defaults():
    assert to_config_dict(PRESET) == {
        "folds": 3,
        "tiles": {"most_tiles": 4, "size": 64},
        "members": [{"backbone": "a", "tiles": None}],
    }


@pytest.mark.parametrize(
    ("toml", "key", "remedy"),
    [
        ("fold = 2", "fold", "did you mean folds? Valid keys: folds, tiles, members"),
        ("zzz = 2", "zzz", "valid keys: folds, tiles, members"),
        ("tiles.max_tiles = 2", "tiles.max_tiles", "did you mean most_tiles?"),
        ("most_tiles = 2", "most_tiles", "move it under [tiles]"),
        ("tiles.folds = 2", "tiles.folds", "move it above the first table header"),
        ("[[members]]\ntiles.zzz = 1", "members[0].tiles.zzz", "valid keys: most_tiles, size"),
        ('" - at `$" = 1', " - at `$", "valid keys: folds"),  # resembles msgspec's path suffix
    ],
)
def test_unknown_key_gets_suggestion(toml, key, remedy):
    with pytest.raises(ConfigError, match="is not a known key") as error:
        apply_overrides(PRESET, toml)
    assert error.value.key == key
    assert error.value.remedy.startswith(remedy)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"folds": 1}, "recipe.folds is not valid (Expected `int` >= 2)"),
        ({"members": [{}]}, "recipe.members[0].backbone is missing"),
    ],
)
def test_convert_config_names_the_prefixed_key(values, expected):
    with pytest.raises(ConfigError) as error:
        convert_config(values, ExampleConfig, "recipe")
    assert str(error.value) == expected


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        pytest.param(b"#" * (MAX_CONFIG_BYTES + 1), "exceeds 1 MiB", id="too large"),
        pytest.param(b"folds = [", "is not valid TOML", id="syntax"),
        pytest.param(b"folds = " + b"[" * 5000, "is not valid TOML", id="nesting"),
        pytest.param("folds = 2".encode("utf-16"), "is not valid TOML in UTF-8", id="encoding"),
    ],
)
def test_load_config_rejects_invalid_file_and_names_it(tmp_path, content, problem):
    (path := tmp_path / "config.toml").write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(f"{path}: the file {problem}")):
        load_config(PRESET, str(path))
