"""Assembles a project from a model's definition, the templates and the kernel sources."""

import re
from collections.abc import Collection
from pathlib import Path

import bcsdk_kernels
from bcsdk._version import __version__
from bcsdk.codegen.definition import ModelDefinition
from bcsdk.codegen.stage_calls import OPENCV
from bcsdk.codegen.weights import Block
from bcsdk.errors import UsageError
from bcsdk.system.files import atomic_write, name_os_errors

FILE_LIST_NAME = "generated-files.txt"

type ProjectFiles = dict[str, list[Block]]  # the parts of each file, by relative path

_TEMPLATE_NAME = "example_model"  # the templates are valid C under this name
_CORE_FAMILIES = ("decision", "drift", "image", "model", "rows", "runtime", "scratch")


def find_source_root() -> Path:
    """Return the directory that has kernels/native and cmake: in the wheel, or the repository."""
    package = Path(bcsdk_kernels.__file__).parent
    return package / "sources" if (package / "sources").is_dir() else package.parents[1]


def assemble_project(definition: ModelDefinition, name: str, embeds_weights: bool) -> ProjectFiles:
    """Return the files of the project whose library is `name`, a C identifier."""
    root = find_source_root()
    native = root / "kernels/native"
    needs_opencv = OPENCV in definition.kernel_families
    replacements = {
        _TEMPLATE_NAME: name,
        _TEMPLATE_NAME.upper(): name.upper(),
        "@VERSION@": re.split(r"[^\d.]", __version__)[0].rstrip("."),
        "@EMBED_WEIGHTS@": "ON" if embeds_weights else "OFF",
        "@NEEDS_OPENCV@": "ON" if needs_opencv else "OFF",
    }

    def read_template(path: str) -> str:
        text = (native / "project" / path).read_text()
        return re.sub("|".join(replacements), lambda match: replacements[match[0]], text)

    def read_public_header(match: re.Match[str]) -> str:
        return (native / "include" / match[1]).read_text()

    header = re.sub(
        '#include "(bcsdk/.*)"', read_public_header, read_template(f"{_TEMPLATE_NAME}.h")
    )
    source = read_template(f"{_TEMPLATE_NAME}.c")
    texts = {
        "CMakeLists.txt": read_template("CMakeLists.txt"),
        "cmake/aarch64.cmake": (root / "cmake/aarch64.cmake").read_text(),
        f"include/{name}.h": header,
        f"src/{name}.c": source.replace('#include "definition.inc"\n', definition.source),
    }
    for directory, prefix in (("predict", ""), ("stages", "src/")):
        for path in (native / "project" / directory).iterdir():
            if needs_opencv or path.name != "opencv.cpp":
                texts[f"{prefix}{directory}/{path.name}"] = read_template(
                    f"{directory}/{path.name}"
                )
    for relative_path in _select_kernel_sources(native, definition.kernel_families):
        texts[f"kernels/{relative_path}"] = (native / relative_path).read_text()
    files: ProjectFiles = {path: [text.encode()] for path, text in sorted(texts.items())}
    return files | {f"{name}.weights": definition.weights}


def _select_kernel_sources(native: Path, families: Collection[str]) -> list[Path]:
    """Return every header, and the files to compile for `families`."""
    prefixes = (*_CORE_FAMILIES, *families)
    paths = [
        path.relative_to(native)
        for directory in ("include", "src", "simd")
        for path in (native / directory).rglob("*.*")
    ]
    return [
        Path("CMakeLists.txt"),
        *(path for path in paths if path.suffix in (".h", ".hpp")),
        *(path for path in paths if path.suffix == ".cpp" and path.parts[1].startswith(prefixes)),
    ]


def validate_output_directory(directory: Path) -> None:
    """Raise UsageError unless `directory` is absent, empty, or an earlier generated project."""
    if (
        directory.exists()
        and not (directory / FILE_LIST_NAME).is_file()
        and any(directory.iterdir())
    ):
        raise UsageError(
            f"{directory} is not empty, and `bcsdk compile` did not write it; pass a new directory"
        )


def write_project(directory: Path, files: ProjectFiles) -> None:
    """Write `files`, and delete those of an earlier project. Any other file is kept."""
    list_path = directory / FILE_LIST_NAME
    earlier_names = list_path.read_text(errors="replace").splitlines() if list_path.exists() else []
    for name in set(earlier_names) - files.keys():
        path = directory / name
        if path.is_file() and path.parent.resolve().is_relative_to(directory.resolve()):
            path.unlink()
    # The list comes first, so that an interrupted run can be repeated.
    file_list = "".join(f"{name}\n" for name in files).encode()
    for name, parts in ({FILE_LIST_NAME: [file_list]} | files).items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if len(parts) > 1:
            with atomic_write(path) as file:  # a running program may have mapped the old weights
                file.writelines(parts)
        elif not path.is_file() or path.read_bytes() != parts[0]:  # keeps a build incremental
            with name_os_errors(path):
                path.write_bytes(parts[0])
