"""The device's trust policy: if it has trusted keys, every bundle must be signed by one."""

import os

DEFAULT_TRUSTED_KEYS_PATH = "/etc/bcsdk/trusted-keys"


def get_trusted_keys_path() -> str | None:
    """Return the path of the trusted keys, or None only if the file certainly does not exist."""
    if path := os.environ.get("BCSDK_TRUSTED_KEYS"):
        return path
    try:
        os.lstat(DEFAULT_TRUSTED_KEYS_PATH)
    except FileNotFoundError:
        return None
    except OSError:
        pass  # fail closed: reading the file will also fail, and report the cause
    return DEFAULT_TRUSTED_KEYS_PATH


def enforce_trust_policy(signatures: bytes | None, digest: str) -> str:
    """Return the time of the latest trusted signature, or "" if the device has no trusted keys.

    Raise BundleError if it has, and none of them signed `digest`.
    """
    if (keys_path := get_trusted_keys_path()) is None:
        return ""
    from bcsdk.bundle.signing import parse_signatures, verify_trusted_signature  # imports PyNaCl

    return verify_trusted_signature(parse_signatures(signatures), digest, keys_path)
