"""Finds the tuning results that pliant 0.1.0 stored. It named each by a hash of the kernel's whole source.

So the name can be found again only from that source: `first_kernels.json.xz` has its fixed files, by name, and the
generated ones have since changed only in a few constants. None of it is ever compiled.
"""

import json
import lzma
import re
from pathlib import Path

from ...compiler.ir.graph import FALSE, Axis
from ...compiler.ir.program import Program
from ...runtime.nvrtc import Source
from ...runtime.tuning_records import as_stored
from .config import varying_operations

_NEWER = "DROPS SUMS_QUERIES FIXED_POINT HAS_BUCKETS OWNS_HEADS BIAS_SLOTS MATRIX_SCATTER IS_REPEATABLE"
_NEWER += " TILE_HEADS BLOCKS WARPS IS_ORDERED MAP_REST SOFTMAX SCORE_CAN_HIDE PAGE_SIZE ENTRY_SIZE IS_LATENT"
_NEWER_CONSTANTS = re.compile(rf"constexpr int ({_NEWER.replace(' ', '|')}) = .*\n")


def as_first_released(source: Source, program: Program) -> Source:
    fixed = json.loads(lzma.decompress(Path(__file__).with_name("first_kernels.json.xz").read_bytes()))
    files = {name: text for name, text in fixed.items() if name == source.name or not name.endswith(".cu")}
    constants = _NEWER_CONSTANTS.sub("", as_stored(source.files["config.h"]))
    files["config.h"] = re.sub(r"(?<=USES_STENCILS = ).", str(int(_used_mask_bits(program))), constants)
    return source._replace(files=files | {name: as_stored(source.files[name]) for name in ("wgmma.h", "mods.h")})


def _used_mask_bits(program: Program) -> bool:
    varying = varying_operations(program.visible)
    gathers = any(node.op == "load" and (Axis.QUERY | Axis.KEY) in node.reads for node in varying)
    return (gathers or len(varying) > 8) and program.poisoned is FALSE
