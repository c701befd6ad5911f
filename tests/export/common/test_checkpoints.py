import os

import numpy as np
import pytest

from bcsdk import UsageError
from bcsdk_export.common import checkpoints
from bcsdk_export.common.checkpoints import open_checkpoint_store, remove_checkpoints


@pytest.fixture
def output_path(tmp_path):
    return str(tmp_path / "model.bcsdk")


def test_checkpoint_is_reused_only_for_equal_dependencies(output_path):
    def compute_step(rows, value):
        return open_checkpoint_store(output_path, np.array(rows)).get_or_compute("a", lambda: value)

    assert compute_step([1, 2], "first") == "first"
    assert compute_step([1, 2], "second") == "first"
    assert compute_step([1, 3], "third") == "third"


def test_checkpoint_of_another_layout_version_is_not_loaded(output_path, monkeypatch):
    open_checkpoint_store(output_path).get_or_compute("step", lambda: "old")
    monkeypatch.setattr(checkpoints, "LAYOUT_VERSION", checkpoints.LAYOUT_VERSION + 1)
    assert open_checkpoint_store(output_path).get_or_compute("step", lambda: "new") == "new"


def test_directory_of_another_user_is_rejected(output_path, monkeypatch):
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    with pytest.raises(UsageError, match="belongs to another user"):
        open_checkpoint_store(output_path)


def test_remove_checkpoints_keeps_other_files(output_path):
    store = open_checkpoint_store(output_path)
    (store.feature_cache_directory / "features.npy").touch()
    (notes_path := store.directory.parent / "notes.txt").touch()
    remove_checkpoints(output_path)
    assert list(notes_path.parent.iterdir()) == [notes_path]
    notes_path.unlink()
    remove_checkpoints(output_path)
    assert not notes_path.parent.exists()
