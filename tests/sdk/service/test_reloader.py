"""ModelReloader, which `bcsdk serve` and `bcsdk listen` share."""

import gc
import weakref

import pytest

from bcsdk.errors import BundleError
from bcsdk.loading import LoadOptions
from bcsdk.service.reloader import ModelReloader
from support.bundles import write_release


@pytest.fixture
def bundle_path(tmp_path):
    return write_release(tmp_path / "model.bcsdk", "1")


def create_reloader(bundle_path, validate_model=lambda _: None, on_load=None):
    return ModelReloader(str(bundle_path), LoadOptions(threads=1), validate_model, on_load)


def test_changed_file_is_tried_once_after_it_is_stable(bundle_path):
    reloader = create_reloader(bundle_path)
    write_release(bundle_path, "2")
    assert [reloader.poll_file() for _ in range(3)] == [None, True, None]
    assert reloader.model.manifest.version == "2"


@pytest.mark.parametrize("callback_name", ["validate_model", "on_load"])
def test_callback_can_reject_replacement(bundle_path, callback_name, caplog):
    def reject_new_version(model):
        if model.manifest.version != "1":
            raise BundleError("unsupported version")

    reloader = create_reloader(bundle_path, **{callback_name: reject_new_version})
    write_release(bundle_path, "2")
    assert (reloader.poll_file(force=True), reloader.model.manifest.version) == (False, "1")
    assert "unsupported version" in caplog.text


def test_replaced_model_is_freed_immediately(bundle_path):
    reloader = create_reloader(bundle_path)
    parser = weakref.ref(reloader.model.parser)  # it is in a reference cycle
    write_release(bundle_path, "2")
    gc.disable()
    try:
        assert reloader.poll_file(force=True)
        assert parser() is None
    finally:
        gc.enable()
