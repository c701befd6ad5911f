"""Keeps a loaded model in sync with its bundle file."""

import gc
import logging
from collections.abc import Callable

from bcsdk.bundle.archive import Bundle, resolve_bundle_path, wrap_bundle_errors
from bcsdk.errors import BundleError, log_warning
from bcsdk.loading import LoadOptions, load_model
from bcsdk.runtime.model import Model
from bcsdk.runtime.self_test import run_model_self_test, run_self_test
from bcsdk.system.files import get_file_signature
from bcsdk.system.memory import trim_heap

logger = logging.getLogger(__name__)


class ModelReloader:
    """Holds in `model` the latest valid bundle at a path: loaded, self-tested and warmed up.

    A replacement must have the same model name, and a self-test. `validate_model` is called before
    the self-test and `on_load` just before the swap; either rejects the model by raising.
    """

    def __init__(
        self,
        bundle_path: str,
        options: LoadOptions,
        validate_model: Callable[[Model], None],
        on_load: Callable[[Model], None] | None = None,
    ) -> None:
        self._path, self._options = resolve_bundle_path(bundle_path), options
        self._validate_model, self._on_load = validate_model, on_load
        self._attempted_signature = self._last_signature = get_file_signature(self._path)
        self.model = self._load_model(expected_name=None)
        free_unused_models()

    def poll_file(self, force: bool = False) -> bool | None:
        """Try a changed file. Return whether it was accepted, or None if there was none to try.

        Unless `force` is set, each file is tried once, when it is unchanged since the last poll.
        """
        previous_signature = self._last_signature
        signature = self._last_signature = get_file_signature(self._path)
        if not force and (
            signature != previous_signature or signature == self._attempted_signature
        ):
            return None
        self._attempted_signature = signature
        try:
            self.model = self._load_model(self.model.manifest.name)
        except Exception as error:  # whatever is wrong with the new file, the old model still works
            log_warning("keeping the bundle in use: %s", error)
            is_accepted = False
        else:
            is_accepted = True
        free_unused_models()
        return is_accepted

    def _load_model(self, expected_name: str | None) -> Model:
        is_node = self._options.cloud is not None
        with Bundle(self._path, allow_thin=is_node) as bundle, wrap_bundle_errors(bundle.origin):
            manifest = bundle.manifest
            if expected_name not in (None, manifest.name):
                raise BundleError(f"its model is {manifest.name}; clients expect {expected_name}")
            model = load_model(self._path, self._options)
            if model.digest != bundle.digest:
                raise BundleError("it changed while it was being loaded")
            self._validate_model(model)
            # A thin bundle's self-test needs the server, and a node must start while that is down.
            if (expected_name is not None or manifest.self_test) and not bundle.omitted_files:
                if is_node:  # tests the local networks, which are the fallback
                    run_self_test(bundle, model.options)
                else:
                    run_model_self_test(bundle, model)
        model.warm_up()
        if self._on_load:
            self._on_load(model)
        logger.info(
            "bcsdk: loaded %s, version %s, digest %s, profile %s",
            manifest.name,
            manifest.version,
            model.digest[:12],
            model.profile,
        )
        return model


def free_unused_models() -> None:
    """Free replaced and rejected models. An idle process might never collect their cycles."""
    gc.collect()
    trim_heap()
