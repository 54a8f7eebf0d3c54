"""The cache on disk."""

import errno
import hashlib
import multiprocessing
import os
import pwd
import resource
import signal
import tempfile
from unittest import mock

import pytest
import torch
from oracle import assert_accurate, dense_attention

import pliant
from pliant.__main__ import main
from pliant.errors import FallbackWarning
from pliant.runtime import cache, host

FORK = multiprocessing.get_context("fork")
DAMAGES = {"empty": lambda x: b"", "cut": lambda x: x[: len(x) // 2], "changed": lambda x: x[:999] + b"?" + x[1000:]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    attend(None)  # so that later calls compile only their mod
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path / "a 'folder' of $HOME"))
    return cache.folder()


def attend(score_mod=lambda s, b, h, q, k: s * 0.8125 + k.sqrt()):
    """Only new processes use this mod, so they never find its kernel in memory."""
    x = torch.randn(1, 1, 20, 8)
    exact = dense_attention(*[x.double()] * 3, score_mod)[0]
    assert_accurate("out", pliant.flex_attention(x, x, x, score_mod), exact, exact, x.dtype)


def in_new_processes(function=attend, count=1):
    """Their exit codes."""
    children = [FORK.Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
        child.kill()
    return [child.exitcode for child in children]


def attend_without_compiling():
    with mock.patch.object(host, "_compile", side_effect=AssertionError):
        attend()


def built(key, code):
    return cache.read_or_build([key], ".bin", lambda: code)


def test_an_entry_is_built_once_for_each_key():
    assert cache.read_or_build(["source", "flags"], ".bin", lambda: b"first") == b"first"
    assert cache.read_or_build(["source", "flags"], ".bin", lambda: b"second") == b"first"
    assert cache.read_or_build(["sourcef", "lags"], ".bin", lambda: b"third") == b"third"


def test_on_windows_records_are_kept_and_kernels_are_built_anew(folder, monkeypatch):
    for name in "geteuid", "O_NOFOLLOW", "O_NONBLOCK":
        monkeypatch.delattr(os, name)
    record = cache.entry_path(["timing"], ".json")
    cache.write(record, b"fastest")
    assert cache.read(record) == b"fastest" and built("key", b"first") == b"first"
    for path in folder.iterdir():
        path.chmod(0o666)  # as Windows reports every file that is not read-only
    with pytest.warns(FallbackWarning, match="compiles anew"):
        assert built("key", b"second") == b"second"


def test_eight_processes_on_one_empty_folder(folder):
    together = FORK.Barrier(8)
    assert in_new_processes(lambda: (together.wait(), attend()), 8) == [0] * 8
    assert len(list(folder.iterdir())) == 1 and in_new_processes(attend_without_compiling) == [0]


def test_a_writer_killed_midway(folder):
    def die_with_half_written(draft, _):
        os.truncate(draft, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(os, "replace", die_with_half_written):
        assert in_new_processes() == [-signal.SIGKILL]
    assert in_new_processes() == in_new_processes(attend_without_compiling) == [0]
    main(["cache", "clear"])
    assert not list(folder.iterdir())


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    in_new_processes()
    (path,) = folder.iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert in_new_processes(attend_without_compiling) == [1]
    assert in_new_processes() == in_new_processes(attend_without_compiling) == [0]


def test_a_full_disk_leaves_no_part_of_an_entry(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert built("key", bytes(5000)) == bytes(5000)

    assert in_new_processes(fill) == [0] and not list(folder.iterdir())


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_a_disk_that_takes_nothing_costs_only_time(folder, code):
    with mock.patch.object(tempfile, "mkstemp", side_effect=OSError(code, os.strerror(code))):
        assert in_new_processes() == [0] and not list(folder.iterdir())


def test_a_read_only_entry_is_used():
    built("key", b"old")
    with mock.patch.object(os, "utime", side_effect=OSError(errno.EROFS, "read-only")):
        assert built("key", b"new") == b"old"


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert built("key", b"built") == b"built"


def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PLIANT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "pliant"


def test_a_user_without_a_home(tmp_path, monkeypatch):
    for name in "PLIANT_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert built("key", b"old") == built("key", b"new") and cache.folder().parent == tmp_path


# ---- Privacy


def test_the_folder_and_its_entries_are_private(folder):
    before = os.umask(0)
    try:
        built("key", b"code")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_a_kernel_that_others_could_have_written_is_not_loaded(folder):
    built("key", b"theirs")
    next(folder.iterdir()).chmod(0o666)
    with pytest.warns(FallbackWarning, match="other users"):
        assert built("key", b"ours") == b"ours"


def test_another_users_kernel_is_not_loaded(folder, monkeypatch):
    built("key", b"theirs")
    if os.geteuid() == 0:
        os.chown(next(folder.iterdir()), 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(FallbackWarning, match="other users"):
        assert built("key", b"ours") == b"ours"


@pytest.mark.parametrize("stand_in", ["another entry", "link", "pipe", "folder"])
def test_nothing_else_passes_for_an_entry(folder, stand_in):
    built("key", b"old")
    (path,) = folder.iterdir()
    moved = path.rename(folder.parent / "moved")
    if stand_in == "another entry":
        built("other key", b"other")
        next(folder.iterdir()).rename(path)
    else:
        {"link": lambda x: x.symlink_to(moved), "pipe": os.mkfifo, "folder": os.mkdir}[stand_in](path)
    assert built("key", b"new") == b"new"


# ---- Size


def test_the_kernels_longest_unused_make_room(folder, monkeypatch):
    monkeypatch.setenv("PLIANT_CACHE_MIB", "1")
    kernel = bytes(300_000)
    for key in "abcadae":
        built(key, kernel)
        for path in folder.iterdir():  # a file system's clock may be coarse
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert [key for key in "abcde" if built(key, b"") == kernel] == ["a", "d", "e"]


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("PLIANT_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="PLIANT_CACHE_MIB"):
        built("key", b"code")


def test_other_files_and_the_first_releases_tuning_results_stay(folder, monkeypatch):
    folder.mkdir()
    others = {folder / name for name in ("notes.txt", "a" * 40 + ".so", "b" * 40 + ".jpg", "pliant-notes.txt")}
    for path in others:
        path.write_bytes(bytes(100))
    tuned = folder / (hashlib.sha256(b"('H200', 'causal')").hexdigest()[:40] + ".tuned")
    tuned.write_bytes(b"winner" + hashlib.sha256(b"winner").digest())
    tuned.chmod(0o664)

    monkeypatch.setenv("PLIANT_CACHE_MIB", "0")
    for key in "ab":
        built(key, b"code")
    assert len(list(folder.iterdir())) == len(others) + 2
    assert cache.read(cache.entry_path(["H200", "causal"], ".tuned")) == b"winner"
    main(["cache", "clear"])
    assert set(folder.iterdir()) == others
