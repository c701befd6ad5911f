"""Exports a bundle's members in the formats of other tools."""

import re
from pathlib import Path

import msgspec

from bcsdk.bundle.archive import MANIFEST_NAME, Bundle, wrap_bundle_errors
from bcsdk.errors import BundleError, UsageError, require_extra
from bcsdk.stages import Network, TreeEnsemble
from bcsdk.system.files import atomic_write


def export_members(
    bundle_path: str, export_format: str, output_directory: Path
) -> list[tuple[str, str]]:
    """Write each member and the manifest, and return a (path, description) row for each."""
    if output_directory.exists() and not output_directory.is_dir():
        raise UsageError(f"{output_directory} is a file; the output must be a directory")
    exported_names: dict[str, str] = {}  # by file name in the bundle
    contents: dict[Path, bytes] = {}
    rows = []
    with Bundle(bundle_path) as bundle:
        bundle.verify_files()
        for stage in bundle.manifest.stages:
            # The fast profile may run a file in a second stage.
            if not isinstance(stage, Network | TreeEnsemble) or stage.file in exported_names:
                continue
            used_stems = {Path(name).stem.lower() for name in exported_names.values()}
            stem = _create_unique_stem(stage.file, used_stems)
            with wrap_bundle_errors(bundle.origin):
                files = _convert_member(stage, bundle.read_file(stage.file), export_format)
            contents |= {output_directory / (stem + suffix): data for suffix, data in files.items()}
            exported_names[stage.file] = stem + next(iter(files))
            signature = f"{stage.inputs[0]} -> {', '.join(stage.outputs)}"
            rows.append((str(output_directory / exported_names[stage.file]), signature))
    manifest = {**msgspec.to_builtins(bundle.manifest), "files": exported_names}
    contents[output_directory / MANIFEST_NAME] = msgspec.json.format(msgspec.json.encode(manifest))
    _write_files(output_directory, contents)
    return [*rows, (str(output_directory / MANIFEST_NAME), "the full stage graph")]


def _create_unique_stem(file_name: str, used_stems: set[str]) -> str:
    """Sanitize `file_name`, which is untrusted and must not escape the output directory."""
    path = Path(file_name.removeprefix("members/")).with_suffix("")
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", path.as_posix())
    while stem.lower() in used_stems:
        stem += "_"
    return stem


def _convert_member(
    stage: Network | TreeEnsemble, data: bytes, export_format: str
) -> dict[str, bytes]:
    """Return the member's files by suffix. The first is the one to pass to the other tool."""
    if isinstance(stage, Network):
        return _convert_to_openvino(data) if export_format == "openvino" else {".onnx": data}
    from bcsdk_export.forests.exporters import export_onnx, export_treelite

    try:
        with require_extra("train", "exporting a forest"):
            is_onnx = export_format == "onnx"
            return {".onnx": export_onnx(data)} if is_onnx else {".tl": export_treelite(data)}
    except UsageError:
        raise
    except ValueError as error:
        raise BundleError(f"stage {stage.name} is not valid: {error}") from None


def _convert_to_openvino(graph: bytes) -> dict[str, bytes]:
    with require_extra("openvino", "exporting to OpenVINO"):
        from bcsdk.engines.openvino import convert_to_ir

    return dict(zip((".xml", ".bin"), convert_to_ir(graph), strict=True))


def _write_files(directory: Path, contents: dict[Path, bytes]) -> None:
    """Overwrite nothing: an imported member is named after the user's own model file."""
    for path, data in contents.items():
        if path.exists() and path.read_bytes() != data:
            raise UsageError(f"the output would overwrite {path}; choose another directory")
    directory.mkdir(parents=True, exist_ok=True)
    for path, data in contents.items():
        with atomic_write(path) as file:
            file.write(data)
