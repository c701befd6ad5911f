"""The bundle format: its manifest, and reading, verifying, signing and writing bundle files."""

from bcsdk.bundle.archive import (
    LARGE_FILE_BYTES,
    SHIPPED_BUNDLES,
    Bundle,
    resolve_bundle_path,
    wrap_bundle_errors,
)
from bcsdk.bundle.input_spec import BinnedMeasurement, Column, ImageInput, InputSpec, TableInput
from bcsdk.bundle.manifest import (
    FORMAT_VERSION,
    BalancedProfile,
    Decision,
    EarlyExit,
    FastProfile,
    Manifest,
    ModelCard,
    OperatingPoint,
    SelfTestCase,
)

__all__ = [
    "FORMAT_VERSION",
    "LARGE_FILE_BYTES",
    "SHIPPED_BUNDLES",
    "BalancedProfile",
    "BinnedMeasurement",
    "Bundle",
    "Column",
    "Decision",
    "EarlyExit",
    "FastProfile",
    "ImageInput",
    "InputSpec",
    "Manifest",
    "ModelCard",
    "OperatingPoint",
    "SelfTestCase",
    "TableInput",
    "resolve_bundle_path",
    "wrap_bundle_errors",
]
