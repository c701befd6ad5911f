"""Formats Python values as C. Text from a bundle reaches the code only through this module."""

import math
import re
import textwrap
from collections.abc import Iterable

_LINE_WIDTH = 100
# Not among them: quotes, backslashes, and the question mark, which can start a trigraph.
_UNSAFE_BYTE_PATTERN = re.compile(rb"[^\w !#$%&'()*+,./:;<=>@\[\]^{|}~-]")
_MAX_IDENTIFIER_LENGTH = 48


class Code(str):
    """A C expression. Any other string becomes a string literal."""


def to_identifier(name: str) -> str:
    """Return the ASCII letters and digits of `name` in lower case, joined by underscores."""
    words = re.findall("[a-z0-9]+", name.lower())
    return "_".join(words)[:_MAX_IDENTIFIER_LENGTH].rstrip("_")


def format_value(value: object) -> str:
    """Return the C literal of `value`. A tuple or a dict is the initializer of a struct."""
    match value:
        case Code():
            return value
        case None:
            return "NULL"
        case str():
            escaped = _UNSAFE_BYTE_PATTERN.sub(lambda m: b"\\%03o" % m[0][0], value.encode())
            return f'"{escaped.decode()}"'
        case int():
            return str(int(value))
        case float() if math.isfinite(value):
            return repr(float(value))
        case float():
            return {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(value, "NAN")
        case tuple():
            return "{" + ", ".join(map(format_value, value)) + "}"
        case dict():
            return "{" + ", ".join(f".{key} = {format_value(v)}" for key, v in value.items()) + "}"
    raise TypeError(f"value has no C literal; got {type(value).__name__}")


def format_struct(type_name: str, *fields: object) -> Code:
    """Return a compound literal."""
    return Code(f"({type_name}){format_value(fields)}")


def format_call(function: str, *arguments: object) -> str:
    """Return a call expression."""
    return f"{function}({', '.join(map(format_value, arguments))})"


class Constants:
    """The static constants of a C file, each defined before those that refer to it."""

    def __init__(self) -> None:
        self.definitions: list[str] = []

    def add_array(self, type_name: str, name: str, items: Iterable[object]) -> Code:
        """Define an array, and return its unique name. An empty one is NULL."""
        items = list(items)
        if not items:
            return Code("NULL")
        lines = [format_value(item) + "," for item in items]
        if all(isinstance(item, int | float) for item in items):
            lines = textwrap.wrap(" ".join(lines), _LINE_WIDTH - 4, break_on_hyphens=False)
        name = f"{name}_{len(self.definitions)}"
        self._add_definition(f"{type_name} {name}[]", lines)
        return Code(name)

    def add_strings(self, name: str, texts: Iterable[str]) -> Code:
        """Define an array of strings, and return its name."""
        return self.add_array("char* const", name, texts)

    def add_struct(self, type_name: str, name: str, fields: dict[str, object]) -> Code:
        """Define the struct `name`, and return its address."""
        lines = [f".{key} = {format_value(value)}," for key, value in fields.items()]
        self._add_definition(f"{type_name} {name}", lines)
        return Code(f"&{name}")

    def _add_definition(self, declaration: str, lines: list[str]) -> None:
        body = "".join(f"    {line}\n" for line in lines)
        self.definitions.append(f"static const {declaration} = {{\n{body}}};\n")
