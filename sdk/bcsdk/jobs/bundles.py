"""Operations on bundle files: listing, signing, thinning and checking them."""

import os

import msgspec
from nacl.signing import SigningKey

from bcsdk.bundle import signing
from bcsdk.bundle.archive import MAX_SIGNATURES_BYTES, SHIPPED_BUNDLES, Bundle, wrap_bundle_errors
from bcsdk.bundle.trust import get_trusted_keys_path
from bcsdk.bundle.writer import copy_bundle, get_omittable_files
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import UsageError
from bcsdk.runtime.executor import select_engine
from bcsdk.runtime.self_test import run_balanced_self_test, run_fast_self_test, run_self_test
from bcsdk.system.files import atomic_write
from bcsdk_kernels import isa


class Signer(msgspec.Struct):
    """A key whose signature is in a bundle. `name` is its name among the trusted keys."""

    key: str
    valid: bool
    trusted: bool
    name: str | None


class ShippedModel(msgspec.Struct, kw_only=True):
    """A bundle in the package."""

    name: str
    version: str
    intended_use: str
    path: str
    size_bytes: int
    digest: str


class DeviceCheck(msgspec.Struct, kw_only=True):
    """The outcome of a self-test that passed."""

    passed: bool = True
    case_count: int = msgspec.field(name="cases")
    max_difference: float = msgspec.field(name="largest_difference")
    engine: str
    device: str
    isa: str


def list_shipped_models() -> list[ShippedModel]:
    """Describe each bundle in the package, whether or not this device trusts it."""
    models = []
    for name, path in SHIPPED_BUNDLES.items():
        with Bundle(path, verify_signature=False) as bundle:
            models.append(
                ShippedModel(
                    name=name,
                    version=bundle.manifest.version,
                    intended_use=bundle.manifest.card.intended_use,
                    path=path,
                    size_bytes=os.path.getsize(path),
                    digest=bundle.digest,
                )
            )
    return models


def list_signers(bundle: Bundle) -> list[Signer]:
    """Verify each signature, and look its key up among this device's trusted keys."""
    with wrap_bundle_errors(bundle.origin):
        key_names = signing.read_trusted_keys(path) if (path := get_trusted_keys_path()) else {}
        return [
            Signer(
                signature.key,
                valid=signature.is_valid_for(bundle.digest),
                trusted=signature.key in key_names,
                name=key_names.get(signature.key) or None,
            )
            for signature in signing.parse_signatures(bundle.signatures)
        ]


def run_device_check(bundle: Bundle, options: RuntimeOptions) -> DeviceCheck:
    """Run the self-tests of every rule and of every profile. Raises BundleError on failure."""
    options = select_engine(bundle, options)
    max_difference = run_self_test(bundle, options)
    run_balanced_self_test(bundle, options)
    run_fast_self_test(bundle, options)
    return DeviceCheck(
        case_count=len(bundle.manifest.self_test),
        max_difference=max_difference,
        engine=options.engine_name,
        device=options.device,
        isa=isa(),
    )


def sign_bundle(bundle_path: str, key: SigningKey, output_path: str) -> str:
    """Write a signed copy and return its digest.

    Other keys' valid signatures are kept, so that devices can rotate keys at different times.
    """
    with Bundle(bundle_path, allow_thin=True, verify_signature=False) as bundle:
        new_signature = signing.sign_digest(key, bundle.digest)
        with wrap_bundle_errors(bundle.origin):
            other_signatures = [
                signature
                for signature in signing.parse_signatures(bundle.signatures)
                if signature.key != new_signature.key and signature.is_valid_for(bundle.digest)
            ]
        encoded = msgspec.json.encode([*other_signatures, new_signature])
        if len(encoded) > MAX_SIGNATURES_BYTES:
            raise UsageError(
                f"{bundle.origin} has {len(other_signatures)} signatures; another would exceed the "
                f"limit of {MAX_SIGNATURES_BYTES} bytes"
            )
        with atomic_write(output_path) as output:
            copy_bundle(bundle, output, signatures=encoded)
    return bundle.digest


def write_thin_bundle(bundle_path: str, output_path: str) -> list[str]:
    """Write a copy without the large networks, and return the names of the omitted files."""
    with Bundle(bundle_path, allow_thin=True) as bundle:
        if os.path.realpath(output_path) == os.path.realpath(bundle.origin):
            raise UsageError(f"the output would overwrite {output_path}, and lose its networks")
        with atomic_write(output_path) as output:
            copy_bundle(bundle, output, thin=True)
    return sorted(get_omittable_files(bundle.manifest))
