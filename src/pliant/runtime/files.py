"""Reads kernel sources, for either compiler."""

import functools
from pathlib import Path


@functools.cache
def read_files(*paths: Path) -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in paths}
