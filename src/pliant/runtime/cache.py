"""The kernel cache on disk. It only ever saves time: an entry that is missing, damaged or unwritable is rebuilt."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("PLIANT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pliant"


def entry_path(key: Iterable[str], suffix: str) -> Path:
    """`key` must hold all that the entry depends on: source, flags, compiler version and target."""
    return folder() / (hashlib.sha256(repr(tuple(key)).encode()).hexdigest()[:40] + suffix)


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def write(path: Path, payload: bytes) -> None:
    """Stores the payload and then its digest, by a rename, so that no other process sees half an entry."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(payload + hashlib.sha256(payload).digest())
            draft.replace(path)


def read_or_build(key: Iterable[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    path = entry_path(key, suffix)
    payload = read(path)
    if payload is None:
        payload = build()
        write(path, payload)
    return payload
