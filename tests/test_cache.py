"""The kernel cache on disk."""

import pytest

from pliant.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path / "a folder"))
    return tmp_path / "a folder"


def test_an_entry_is_built_once_for_each_key(folder):
    assert cache.read_or_build(["source", "flags"], ".bin", lambda: b"first") == b"first"
    assert cache.read_or_build(["source", "flags"], ".bin", lambda: b"second") == b"first"
    assert cache.read_or_build(["sourcef", "lags"], ".bin", lambda: b"third") == b"third"
    assert len(list(folder.iterdir())) == 2 and folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: b"?" + x[1:]], ids=["empty", "cut", "changed"]
)
def test_a_damaged_entry_is_rebuilt(damage):
    cache.read_or_build(["key"], ".bin", lambda: b"old")
    path = cache.entry_path(["key"], ".bin")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read_or_build(["key"], ".bin", lambda: b"new") == cache.read(path) == b"new"


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert cache.read_or_build(["key"], ".bin", lambda: b"built") == b"built"


def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PLIANT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "pliant"
