"""Stores which configuration of a kernel won a timing. Every later release must find what this one writes.

A record is a file in the cache. Its name is a hash of the kernel's identity, a list of texts, and it holds the `repr`
of the winner. In format version 1 both use the names that the code had in pliant 0.2.0, so a name that has changed
since then needs a row in `_STORED_NAMES`, and a field that has been added needs its default in `_ADDED`.
"""

import glob
import re
from collections.abc import Iterable

from . import cache

_STORED_NAMES = {
    "hoisted": "strip",
    "hoisted_value": "strip_value",
    "max_hoisted": "max_strips",
    "HOISTED": "STRIPS",
    "MAX_HOISTED": "MAX_STRIPS",
    "HOISTED_BY_DIAGONAL": "DIAGONAL_STRIPS",
    "USES_MASK_BITS": "USES_STENCILS",
    "BIAS_MATRIX": "SHEET",
    "BIAS_IS_BFLOAT16": "SHEET_IS_BFLOAT16",
    "BiasElement": "SheetElement",
    "bias_itemsize": "sheet_itemsize",
    "bias_offset": "sheet_offset",
    "bias_row": "sheet_row",
    "bias_is_aligned": "sheet_is_aligned",
    "KernelClass": "Class",
    "compiler.render.triton_support": "compiler.triton_support",
}
_ADDED = re.compile(r", (tile_heads=1|blocks=1|is_ordered=False|softmax=True|page_size=0|entry_size=0)\b")
_RENAMED = re.compile(rf"\b({'|'.join(map(re.escape, _STORED_NAMES))})\b")


def as_stored(text: str) -> str:
    """Returns generated code, or a `repr`, with the names that records use."""
    return _RENAMED.sub(lambda match: _STORED_NAMES[match[0]], _ADDED.sub("", text))


def name_of(config: object) -> bytes:
    return as_stored(repr(config)).encode()


def find(identities: Iterable[Iterable[str]]) -> bytes | None:
    """Returns the `name_of` the winner under the first identity that has a record."""
    if not glob.glob("*.tuned", root_dir=cache.folder()):  # identities take milliseconds to generate
        return None
    return next(filter(None, (cache.read(cache.entry_path(identity, ".tuned")) for identity in identities)), None)


def write(identity: Iterable[str], config: object) -> None:
    cache.write(cache.entry_path(identity, ".tuned"), name_of(config))
