"""Ed25519 keys, and signatures over a bundle's digest and the signing time."""

import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from bcsdk.errors import BundleError, UsageError
from bcsdk.system.files import name_os_errors
from bcsdk.types import StrictStruct

# The prefixes differ, so that a secret key cannot be mistaken for a public key, or the reverse.
_PUBLIC_KEY_PATTERN = re.compile(r"ed25519:([0-9a-f]{64})")
_SECRET_KEY_PATTERN = re.compile(rb"ed25519-secret:([0-9a-f]{64})\s*")


class Signature(StrictStruct, frozen=True):
    """An entry of signatures.json. `time` has a fixed width, so it sorts as text."""

    key: Annotated[str, msgspec.Meta(pattern=rf"\A{_PUBLIC_KEY_PATTERN.pattern}\Z")]
    time: Annotated[str, msgspec.Meta(pattern=r"\A[0-9-]{10}T[0-9:]{8}\.[0-9]{6}Z\Z")]
    signature: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]

    def is_valid_for(self, digest: str) -> bool:
        """Return whether `key` signed `digest` at `time`."""
        key = VerifyKey(bytes.fromhex(self.key.partition(":")[2]))
        try:
            key.verify(_encode_message(digest, self.time), self.signature)
        except BadSignatureError:
            return False
        return True


def parse_signatures(data: bytes | None) -> list[Signature]:
    """Decode signatures.json. Raise BundleError if it is invalid."""
    try:
        return msgspec.json.decode(data, type=list[Signature]) if data else []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"its signatures are damaged: {error}") from None


def sign_digest(key: SigningKey, digest: str) -> Signature:
    """Sign a bundle's digest and the current time."""
    time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    return Signature(
        format_public_key(key), time, key.sign(_encode_message(digest, time)).signature
    )


def _encode_message(digest: str, time: str) -> bytes:
    """The prefix separates bundle signatures from anything else that the key signs."""
    return f"bcsdk bundle {digest} {time}".encode()


def format_public_key(key: SigningKey) -> str:
    """Return the public key of `key`, as the trusted keys file lists it."""
    return f"ed25519:{bytes(key.verify_key).hex()}"


def create_key_file(path: str) -> SigningKey:
    """Write a new secret key that only its owner can read. Fail if `path` exists."""
    key = SigningKey.generate()
    with (
        name_os_errors(path),
        open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(f"ed25519-secret:{bytes(key).hex()}\n")
        file.flush()
        os.fsync(file.fileno())
    return key


def read_secret_key(path: str) -> SigningKey:
    """Read a file that `create_key_file` wrote."""
    with open(path, "rb") as file:
        match = _SECRET_KEY_PATTERN.fullmatch(file.read(256))
    if not match:
        raise UsageError(f"{path} is not a secret key; create one with `bcsdk sign --new-key FILE`")
    return SigningKey(bytes.fromhex(match[1].decode()))


def read_trusted_keys(path: str) -> dict[str, str]:
    """Return the name of each public key in `path`. Raise BundleError if the file is invalid."""
    prefix = f"every bundle is rejected until the trusted keys in {path} can be read"
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.split() for line in file]
    except (OSError, UnicodeDecodeError) as error:
        raise BundleError(f"{prefix}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    names = {}
    for number, fields in enumerate(lines, 1):
        if fields and not fields[0].startswith("#"):
            if not _PUBLIC_KEY_PATTERN.fullmatch(fields[0]):  # never quoted: it may be a secret
                raise BundleError(
                    f"{prefix}: line {number} is not ed25519: and 64 hexadecimal digits"
                )
            names[fields[0]] = " ".join(fields[1:])
    if not names:
        raise BundleError(f"{prefix}: it lists no key")
    return names


def verify_trusted_signature(signatures: Sequence[Signature], digest: str, keys_path: str) -> str:
    """Return when a key in `keys_path` last signed `digest`. Raise BundleError if none has."""
    trusted_keys = read_trusted_keys(keys_path)
    trusted = [signature for signature in signatures if signature.key in trusted_keys]
    if times := [signature.time for signature in trusted if signature.is_valid_for(digest)]:
        return max(times)
    if trusted:
        raise BundleError("its signature does not match: it was changed after it was signed")
    status = f"signed by {signatures[0].key}" if signatures else "not signed"
    raise BundleError(
        f"it is {status}, and this device accepts only bundles signed by a key in {keys_path}; "
        "sign it with `bcsdk sign`"
    )
