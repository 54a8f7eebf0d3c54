"""The cache on disk. It only ever saves time: an entry that is missing, damaged or unwritable is rebuilt.

Kernels are native code, and the folder may be one that others can write to. So the folder is never trusted, only a file
that nobody else can have written or renamed.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size
_DEFAULT_MIB = 1024
# The folder may hold other programs' files, so all that pliant may remove unasked has its name on it.
_PREFIX = "pliant-"
_DISPOSABLE = re.compile(rf"{_PREFIX}([0-9a-f]{{40}}\.\w+|\w+\.draft)")
_RECORD = re.compile(r"[0-9a-f]{40}\.\w+")


def folder() -> Path:
    chosen = os.environ.get("PLIANT_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pliant")
    try:
        return Path(chosen).expanduser()
    except RuntimeError:  # a container's user may have no home
        return Path(tempfile.gettempdir(), f"pliant-{_user()}")


def entry_path(key: Iterable[str], suffix: str, prefix: str = "") -> Path:
    """Returns the path of an entry.

    `key` must hold all that the entry depends on: source, flags, compiler version and target.
    """
    return folder() / f"{prefix}{hashlib.sha256(repr(tuple(key)).encode()).hexdigest()[:40]}{suffix}"


def read(path: Path) -> bytes | None:
    """Reads a small record that is never run, such as the result of a timing. It stays until the user removes it."""
    return _load(path, seal=b"")[0]


def write(path: Path, payload: bytes) -> None:
    _store(path, payload + _digest(payload, seal=b""))


def read_or_build(key: Iterable[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    path = entry_path(key, suffix, _PREFIX)
    seal = path.name.encode()  # or one kernel could be passed off as another
    code, is_private = _load(path, seal)
    if code is not None and is_private:
        with contextlib.suppress(OSError):
            os.utime(path)
        return code
    if code is not None:
        warn_once(f"pliant compiles anew, since other users may have written the kernels in {path.parent}")
    code = build()
    _store(path, code + _digest(code, seal))
    return code


def save_text(text: str, suffix: str) -> Path | None:
    """Saves a file for the user to read, if the folder is writable."""
    path = entry_path([text], suffix, _PREFIX)
    return path if _store(path, text.encode()) else None


def entries() -> list[Path]:
    """Returns every file that is certainly pliant's."""
    paths = folder().iterdir() if folder().exists() else ()
    return [x for x in paths if _DISPOSABLE.fullmatch(x.name) or (_RECORD.fullmatch(x.name) and read(x) is not None)]


def _digest(payload: bytes, seal: bytes) -> bytes:
    return hashlib.sha256(payload + seal).digest()


def _load(path: Path, seal: bytes) -> tuple[bytes | None, bool]:
    """Returns the payload if it is whole, and whether only this user and root can have written it."""
    try:
        with open(path, "rb", opener=_open_in_place) as file:
            status, stored = os.fstat(file.fileno()), file.read() or b""
    except OSError:
        return None, False
    payload, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    is_private = status.st_uid in (0, _user()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return payload if _digest(payload, seal) == digest else None, is_private


def _open_in_place(path: str, flags: int) -> int:
    """Follows no link, and waits for no pipe. Windows has neither flag."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))


def _user() -> int:
    """Windows has no user ids. It reports owner 0 and a world-writable mode, so no kernel there is trusted."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _store(path: Path, contents: bytes) -> bool:
    """Writes an entry by a rename, so that no other process sees half of it."""
    room = _size_limit() - len(contents)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim(path.parent, room)
        descriptor, draft = tempfile.mkstemp(".draft", _PREFIX, path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(contents)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _size_limit() -> int:
    text = os.environ.get("PLIANT_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ValueError(f"PLIANT_CACHE_MIB must be a whole number of MiB, and is {text!r}")
    return int(text) * 2**20


def _trim(within: Path, room: int) -> None:
    """Removes this user's kernels, longest unused first, until the rest fit. Other processes may be doing the same."""
    found = []
    for name in filter(_DISPOSABLE.fullmatch, os.listdir(within)):
        with contextlib.suppress(OSError):
            if (status := os.lstat(within / name)).st_uid == _user():
                found.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(found, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(within / name)
