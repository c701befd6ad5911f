import pytest

from bcsdk_export.bundling import model_cache
from bcsdk_export.converters.members import TreeMember

MEMBERS = {"members/a.forest": TreeMember("model", "XGBoost")}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_read_members_returns_entry_for_digest():
    model_cache.write_members("a", MEMBERS)
    assert model_cache.read_members("a") == MEMBERS
    assert model_cache.read_members("b") is None


def test_read_members_ignores_entry_from_other_layout(monkeypatch):
    model_cache.write_members("a", MEMBERS)
    monkeypatch.setattr(model_cache, "LAYOUT_VERSION", model_cache.LAYOUT_VERSION + 1)
    assert model_cache.read_members("a") is None


def test_write_members_limits_entry_count(tmp_path):
    for index in range(model_cache.MAX_ENTRIES + 2):
        model_cache.write_members(str(index), MEMBERS)
    assert len(list(tmp_path.rglob("*.pickle"))) == model_cache.MAX_ENTRIES
