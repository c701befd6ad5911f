"""The per-user cache, and the device fingerprint that keys its entries.

The cache is optional: an entry that is missing, corrupt or unwritable only costs time.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
from typing import BinaryIO

import bcsdk_kernels
from bcsdk._version import __version__
from bcsdk.system.files import atomic_write

# Module name -> prefix of its distribution's name.
_LIBRARIES = {"onnxruntime": "onnxruntime", "openvino": "openvino-", "cv2": "opencv"}
_CPU_FIELD_PATTERN = r"(?m)^(?:model name|flags|Features|CPU (?:implementer|part))\s*:.*"
_CPU_INFO_CHARACTERS = 8192  # covers one core: reading all cores is slow on a large host
_DIGEST_BYTES = 32


def get_cache_path(*names: str) -> str:
    """Return the path of `names` under the cache directory."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Without a home directory "~" is not expanded, and would be created in the working directory.
    return os.path.join(os.devnull if root.startswith("~") else root, "bcsdk", *names)


def compute_fingerprint(*settings: object) -> str:
    """Return an entry name that depends on the CPU, the library versions and `settings`."""
    key = (_get_installation_info(), bcsdk_kernels.isa(), settings)
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def write_entry(kind: str, name: str, data: bytes) -> bool:
    """Store `data` as the entry `kind/name`, and return whether that succeeded."""
    try:
        create_directory(kind)
        with atomic_write(get_cache_path(kind, name)) as file:
            file.writelines([_compute_digest(name, data), data])
    except OSError:
        return False
    return True


def read_entry(kind: str, name: str) -> bytes | None:
    """Return the data of the entry `kind/name`, or None if it is missing or corrupt."""
    with contextlib.suppress(OSError), open_owned_file(get_cache_path(kind, name)) as file:
        digest = file.read(_DIGEST_BYTES)
        data = file.read()
        if digest == _compute_digest(name, data):
            return data
    return None


def create_directory(kind: str) -> str:
    """Create the private directory for entries of `kind`, and return its path."""
    os.makedirs(get_cache_path(), 0o700, exist_ok=True)
    os.makedirs(get_cache_path(kind), 0o700, exist_ok=True)
    return get_cache_path(kind)


def open_owned_file(path: str) -> BinaryIO:
    """Open `path` only if this user owns it, because entries contain compiled code and pickles."""
    if os.stat(path).st_uid != os.geteuid():
        raise PermissionError(f"{path} belongs to another user")
    return open(path, "rb")


def _compute_digest(name: str, data: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()


@functools.cache
def _get_installation_info() -> tuple[object, ...]:
    system = os.uname()
    try:
        with open("/proc/cpuinfo") as file:
            first_core = file.read(_CPU_INFO_CHARACTERS).partition("\n\n")[0]
        cpu = re.findall(_CPU_FIELD_PATTERN, first_core)
    except OSError:
        cpu = [system.nodename]  # the CPU is unknown, so entries are valid on this host only
    return system.machine, cpu, __version__, _list_library_versions()


def _list_library_versions() -> list[list[str]]:
    """List each library's metadata directories. Importing it or importlib.metadata is too slow."""
    list_directory = functools.cache(os.listdir)
    versions = []
    for module_name, prefix in _LIBRARIES.items():
        spec = importlib.util.find_spec(module_name)
        origin = spec.origin if spec else None
        names = list_directory(os.path.dirname(os.path.dirname(origin))) if origin else []
        versions.append(sorted(name for name in names if name.startswith(prefix)))
    return versions
