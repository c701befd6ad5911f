"""The served models, each of which is replaced when its bundle file changes."""

import functools
import io
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from bcsdk import wire
from bcsdk.bundle.archive import Bundle, resolve_bundle_path
from bcsdk.bundle.writer import copy_bundle
from bcsdk.errors import BundleError
from bcsdk.loading import LoadOptions
from bcsdk.runtime.model import Model
from bcsdk.runtime.self_test_cases import get_self_test_cases
from bcsdk.server.auth import HttpError
from bcsdk.server.requests import MAX_REQUEST_IMAGES, MAX_REQUEST_ROWS, TensorParser
from bcsdk.service.reloader import ModelReloader, free_unused_models
from bcsdk.system.files import get_file_signature
from bcsdk.system.parallel import set_concurrency

_CHUNK_BYTES = 256 << 10


class ServedModel:
    """A loaded model, with its protocol metadata and its bundle file for downloads."""

    def __init__(self, model: Model, bundle_path: str) -> None:
        self.model = model
        self.name, self.version = model.manifest.name, model.manifest.version
        # It stays open, so that it remains readable after another file replaces it.
        self._file = open(resolve_bundle_path(bundle_path), "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._signature = get_file_signature(self._file.fileno())
        with Bundle(self._file) as bundle:
            if bundle.digest != model.digest:
                raise BundleError(f"{bundle_path} changed while it was being loaded")
            warm_up_cases = get_self_test_cases(bundle)[:2]
        # A network has one session for concurrent cases and another for a single case.
        for concurrency in dict.fromkeys((model.worker_count, 1)):
            set_concurrency(concurrency)
            model.predict_batch(model.parser.parse_cases(warm_up_cases))
        self.parser = TensorParser(model)
        self._identities = {
            profile: wire.ModelIdentity(model.digest, model.rule, model.operating_point, profile)
            for profile in ("exact", model.profile)
        }
        self._thin_lock = threading.Lock()
        self._thin_bundle: bytes | None = None

    def resolve_identity(self, requested: wire.ModelIdentity) -> wire.ModelIdentity:
        """Return the identity that serves a request. Exact also serves a request for balanced."""
        profile = self.model.profile
        if requested.profile in ("exact", "balanced") and requested.profile != profile:
            profile = "exact"
        identity = self._identities[profile]
        if mismatch := requested.find_mismatch(identity):
            raise HttpError(409, mismatch)
        return identity

    def get_metadata(self, versions: list[str]) -> dict[str, Any]:
        """Return the body of the protocol's model metadata response."""
        return {
            "name": self.name,
            "versions": versions,
            "platform": "bcsdk",
            "inputs": self.parser.input_metadata,
            "outputs": [
                {
                    "name": wire.PROBABILITIES,
                    "datatype": "FP64",
                    "shape": [-1, len(self.model.classes)],
                },
                {"name": wire.RESULT, "datatype": "BYTES", "shape": [-1]},
            ],
            "parameters": {
                **msgspec.structs.asdict(self._identities[self.model.profile]),
                "version": self.version,
                "classes": self.model.classes,
                "columns": self.model.columns,
            },
        }

    def get_config(self) -> dict[str, Any]:
        """Return the tensors as Triton's ModelConfig, whose `dims` omit the case axis."""

        def convert_tensor(tensor: dict[str, Any]) -> dict[str, Any]:
            data_type = f"TYPE_{tensor['datatype']}".replace("BYTES", "STRING")
            return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"][1:]}

        metadata = self.get_metadata([self.version])
        has_images = self.model.manifest.inputs.image is not None
        return {
            "name": self.name,
            "platform": metadata["platform"],
            "backend": metadata["platform"],
            "max_batch_size": MAX_REQUEST_IMAGES if has_images else MAX_REQUEST_ROWS,
            "input": [
                convert_tensor(tensor) | {"optional": has_images} for tensor in metadata["inputs"]
            ],
            "output": [convert_tensor(tensor) for tensor in metadata["outputs"]],
        }

    def stream_bundle(self, thin: bool) -> tuple[int, Iterator[bytes]]:
        """Return the size and the chunks of the loaded file, even if its path now names another."""
        self._check_file_unchanged()
        if not thin:
            size_bytes = os.fstat(self._file.fileno()).st_size
            return size_bytes, map(self._read_chunk, range(0, size_bytes, _CHUNK_BYTES))
        with self._thin_lock:
            if self._thin_bundle is None:
                with Bundle(self._file) as bundle:
                    copy_bundle(bundle, output := io.BytesIO(), thin=True)
                self._check_file_unchanged()
                self._thin_bundle = output.getvalue()
        stream = io.BytesIO(self._thin_bundle)
        return len(self._thin_bundle), iter(functools.partial(stream.read, _CHUNK_BYTES), b"")

    def _read_chunk(self, offset: int) -> bytes:
        chunk = os.pread(self._file.fileno(), _CHUNK_BYTES, offset)
        self._check_file_unchanged()
        return chunk

    def _check_file_unchanged(self) -> None:
        if get_file_signature(self._file.fileno()) != self._signature:
            raise HttpError(503, "the bundle's file was overwritten, and no new one is loaded yet")


class ModelRegistry:
    """One model per path. `on_load` is called before each is served, and rejects it by raising."""

    def __init__(
        self, bundle_paths: Sequence[str], options: LoadOptions, on_load: Callable[[Model], None]
    ) -> None:
        self._on_load = on_load
        self._models: dict[int, ServedModel] = {}  # by index in `bundle_paths`
        self._replaced_models: weakref.WeakSet[Model] = weakref.WeakSet()
        self._reloaders = [
            ModelReloader(
                path,
                options,
                functools.partial(self._validate_model, index),
                functools.partial(self._publish_model, index, path),
            )
            for index, path in enumerate(bundle_paths)
        ]

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def get_model(self, name: str, version: str | None = None) -> ServedModel:
        """Return a model or raise HttpError 404. Without `version`, the last with that name."""
        for served in reversed(self._models.values()):
            if served.name == name and version in (None, served.version):
                return served
        available = ", ".join(f"{served.name} (version {served.version})" for served in self)
        raise HttpError(404, f"there is no such model or version; this server has {available}")

    def poll_files(self, force: bool) -> list[bool]:
        """Try the changed bundle files, and return whether each was accepted."""
        outcomes = [reloader.poll_file(force) for reloader in self._reloaders]
        if self._replaced_models:  # requests in flight kept them alive
            free_unused_models()
        return [outcome for outcome in outcomes if outcome is not None]

    def _validate_model(self, index: int, model: Model) -> None:
        name, version = model.manifest.name, model.manifest.version
        for other_index, other in self._models.items():
            if other_index != index and (other.name, other.version) == (name, version):
                raise BundleError(
                    f"another bundle is also version {version} of {name}; serve one of them"
                )
        old = self._models.get(index)
        if old and (model.columns, model.classes) != (old.model.columns, old.model.classes):
            raise BundleError(
                "its columns or classes differ, and clients identify them by their order; restart "
                "the server to load it"
            )

    def _publish_model(self, index: int, bundle_path: str, model: Model) -> None:
        served = ServedModel(model, bundle_path)
        self._on_load(model)
        if old := self._models.get(index):
            self._replaced_models.add(old.model)
        self._models[index] = served
