"""The TOML loader for recipe configs and the export spec, and the constrained types of fields.

Every key is a field's `encode_name`, which may differ from its attribute name.
"""

import difflib
import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.inspect import StructType, type_info

from bcsdk.errors import UsageError

PositiveInt = Annotated[int, Meta(ge=1)]
FoldCount = Annotated[int, Meta(ge=2)]
InputSize = Annotated[int, Meta(ge=32, le=1024)]  # the side of a network's input, in pixels
NonNegativeFloat = Annotated[float, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
OpenUnitInterval = Annotated[float, Meta(gt=0, lt=1)]
ProperFraction = Annotated[float, Meta(ge=0, lt=1)]

MAX_CONFIG_BYTES = 1 << 20

# msgspec gives the key and its path, such as $.members[0].image, only in the text of an error.
_VALIDATION_ERROR = re.compile(
    r"(?:Object (?P<kind>contains unknown|missing required) field `(?P<name>.*?)`|(?P<detail>.*?))"
    r"(?: - at `\$(?P<path>[\w.\[\]]*)`)?",
    re.DOTALL,
)


class ConfigError(UsageError):
    """An invalid config: the dotted `key`, the `problem` with it, and the `remedy` if known."""

    def __init__(self, key: str, problem: str = "is missing", remedy: str | None = None) -> None:
        super().__init__(f"{key} {problem}; {remedy}" if remedy else f"{key} {problem}")
        self.key = key
        self.problem = problem
        self.remedy = remedy


def load_config[T](preset: T, path: str | None) -> T:
    """Return `preset` with the keys of the TOML file at `path`, if any, overriding its own."""
    try:
        return preset if path is None else _override_config(preset, read_toml(path))
    except ConfigError as error:
        raise UsageError(f"{path}: {error}") from None


def apply_overrides[T](config: T, toml: str) -> T:
    """Return `config` with the keys of the TOML text overriding its own."""
    return _override_config(config, parse_toml(toml.encode()))


def read_toml(path: str) -> dict[str, Any]:
    """Read a TOML file of at most MAX_CONFIG_BYTES."""
    with open(path, "rb") as file:
        return parse_toml(file.read(MAX_CONFIG_BYTES + 1))


def parse_toml(data: bytes) -> dict[str, Any]:
    """Parse UTF-8 TOML, with or without a byte order mark. Raise ConfigError if it is invalid."""
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError("the file", f"exceeds {MAX_CONFIG_BYTES >> 20} MiB", "pass a TOML file")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML in UTF-8 ({error})"
        raise ConfigError("the file", problem, "correct its syntax or encoding") from None


def convert_config[T](values: Mapping[str, Any], config_type: type[T], key_prefix: str = "") -> T:
    """Validate `values` as a `config_type`, and raise ConfigError for the first invalid key.

    `key_prefix` is the dotted key of `values` in its file, if they are not the top-level table.
    """
    try:
        return msgspec.convert(values, config_type)
    except msgspec.ValidationError as error:
        match = _VALIDATION_ERROR.fullmatch(str(error))
    assert match
    path = match["path"] or ""
    if not match["kind"]:
        raise ConfigError((key_prefix + path).lstrip("."), f"is not valid ({match['detail']})")
    key = f"{key_prefix}{path}.{match['name']}".removeprefix(".")
    if match["kind"] == "missing required":
        raise ConfigError(key)
    raise ConfigError(key, "is not a known key", _suggest_key(config_type, path, match["name"]))


def to_config_dict(config: Any) -> Any:
    """Convert a struct to nested dicts and lists. Defaults are included, and tags are not."""
    if isinstance(config, msgspec.Struct):
        fields = msgspec.structs.fields(config)
        config = {field.encode_name: getattr(config, field.name) for field in fields}
    if isinstance(config, dict):
        return {key: to_config_dict(value) for key, value in config.items()}
    return list(map(to_config_dict, config)) if isinstance(config, tuple | list) else config


def _override_config[T](config: T, overrides: dict[str, Any]) -> T:
    return convert_config(_merge_tables(to_config_dict(config), overrides), type(config))


def _merge_tables(base: Any, overrides: Any) -> Any:
    """Merge tables recursively. Any other value, including a list, replaces the base value."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _merge_tables(base.get(key), value) for key, value in overrides.items()}


def _suggest_key(config_type: type[Any], path: str, unknown_key: str) -> str:
    """Return the remedy for `unknown_key` in the table at the msgspec `path`."""
    fields = root_fields = _get_table_fields(type_info(config_type))
    for key in re.findall(r"\.(\w+)", path):
        fields = _get_table_fields(fields.get(key))
    if unknown_key in root_fields:
        return "move it above the first table header"
    if tables := [
        key for key, info in root_fields.items() if unknown_key in _get_table_fields(info)
    ]:
        return "move it under " + " or ".join(f"[{table}]" for table in tables)
    if matches := difflib.get_close_matches(unknown_key, fields, 1):
        return f"did you mean {matches[0]}? Valid keys: {', '.join(fields)}"
    return f"valid keys: {', '.join(fields)}"


def _get_table_fields(info: Any) -> dict[str, Any]:
    """Return the type of each key of a struct type, looking through unions and containers."""
    if isinstance(info, StructType):
        return {field.encode_name: field.type for field in info.fields}
    wrapped = [getattr(info, name, None) for name in ("type", "item_type", "value_type")]
    wrapped += getattr(info, "types", ()) + getattr(info, "item_types", ())
    return next(filter(None, map(_get_table_fields, filter(None, wrapped))), {})
