"""Attention in Triton, for NVIDIA, AMD and Intel GPUs."""

import functools
import importlib
from typing import Any

import torch

from ...errors import ToolchainError
from ...sparsity.tile_counts import USUAL_TILE, TileCount
from ...sparsity.tile_map import ceil_div
from .. import retiling, stored_keys
from ..aligned import is_addressable, on_aligned_rows
from ..packed_heads import FEW_TILES
from ..spec import SHORT_QUERY, Choose, Listing, Plan, Spec
from ..streaming import fits_one_tile, streamed_axis

NAME = "triton"

_DEVICE_TYPES = ("cuda", "xpu")  # ROCm's devices are called cuda too
_DTYPES = torch.bfloat16, torch.float16, torch.float32
_MAX_WIDTH = 576
_MAX_LISTED = 2**29  # padded to twice as many lanes, they still count in 32 bits
_MANY_KEYS = 4096  # from which a tile takes longer than the launch of a merge
_COSTS = {USUAL_TILE: 1, (64, 64): 1.2}  # of a score, by the size of the mask's blocks


def unsupported(spec: Spec) -> str | None:
    widths = spec.query.shape[3], spec.value.shape[3]
    if spec.device.type not in _DEVICE_TYPES:
        return f"it needs a GPU, and the tensors are on {spec.device}"
    if spec.dtype not in _DTYPES:
        return f"it runs bfloat16, float16 and float32, and not {spec.dtype}"
    if max(widths) > _MAX_WIDTH:
        return f"its head sizes end at {_MAX_WIDTH}, and these are {widths}"
    if spec.entries and spec.entries[3] * spec.block_size[1] > _MAX_LISTED:
        return f"a list of an index mask may show at most {_MAX_LISTED} keys"
    return None


def beats_hopper(spec: Spec) -> bool:
    """Returns whether a pass that the Hopper back end could run too is better run here."""
    return spec.upstream is None and (_has_few_tiles(spec) or _suits_stored_keys(spec))


def _has_few_tiles(spec: Spec) -> bool:
    batch, heads, q_len, kv_len = spec.extents
    tiles = batch * heads // spec.group * ceil_div(spec.group * q_len, 128)
    has_few_splits = 2 * tiles > FEW_TILES  # which save less, so that it takes more keys to repay the merge
    return tiles <= FEW_TILES and kv_len >= (2 * _MANY_KEYS if has_few_splits else _MANY_KEYS)


def _splits_keys(most_queries: int, spec: Spec) -> bool:
    return (spec.query.shape[2] <= most_queries and not fits_one_tile(spec)) or _has_few_tiles(spec)


def reads_as_stored(spec: Spec) -> bool:
    """Returns whether the kernels take the keys and the values as `stored_keys.py` describes them."""
    return _suits_stored_keys(spec) and (spec.float8 is None or _passes().has_float8(spec.device))


def _suits_stored_keys(spec: Spec) -> bool:
    """Without a softmax, weights could overflow the float16 in which they meet float8 values."""
    if not stored_keys.are_worth_reading(spec) or fits_one_tile(spec) or not spec.settings.softmax:
        return False
    return all(is_addressable(x, (spec.float8 or spec.dtype).itemsize) for x in (spec.key, spec.value))


@functools.cache
def _passes() -> Any:
    """Imports the plans on first use.

    Importing Triton takes a third of a second, which a call that runs elsewhere need not pay.
    """
    try:
        return importlib.import_module(f"{__name__}.passes")
    except ImportError as error:
        raise ToolchainError(f"Triton cannot be imported ({error}); install a GPU build of PyTorch") from error


def cheapest_count(spec: Spec) -> TileCount | None:
    counts = [x for x in retiling.counts_for(spec) if x.tile in _COSTS and x.order is None]
    return min(counts, key=lambda x: x.live * _COSTS[x.tile], default=None)


def plan_pass(most_in_decoding: int, spec: Spec, choose: Choose) -> Plan:
    inner = retiling.retiled(spec, cheapest_count(spec))
    return retiling.around(_plan_tiles(most_in_decoding, inner, choose), spec, inner)


def _plan_tiles(most_in_decoding: int, spec: Spec, choose: Choose) -> Plan:
    if spec.upstream is not None:
        return (_passes().StreamingBackward if fits_one_tile(spec) else _passes().Backward)(spec, choose)
    if spec.tangents or spec.settings.weights:
        return (_passes().ForwardMode if spec.tangents else _passes().Weights)(spec, choose)
    is_decoding = _splits_keys(most_in_decoding, spec) or spec.settings.is_indexed
    return (_passes().Decoding if is_decoding else _passes().Forward)(spec, choose)


@on_aligned_rows
def plan_capture_gradients(spec: Spec, choose: Choose) -> Plan:
    """Returns a backward plan whose only useful gradients are those of the captures."""
    return _passes().StreamingBackward(spec, choose)


plan = on_aligned_rows(functools.partial(plan_pass, SHORT_QUERY))


def describe(spec: Spec) -> str:
    if fits_one_tile(spec):
        return f"one tile for a whole head, with the {str(streamed_axis(spec).name).lower()} axis streaming past it"
    if spec.settings.is_indexed:
        return "a program for each token, with its heads as rows and its keys gathered"
    if spec.upstream is not None:
        return "one kernel for the queries, and one for the keys"
    is_split = _splits_keys(SHORT_QUERY, spec) or spec.settings.backend == "TRITON_DECODE"
    return "split keys" if is_split else "tiles of queries"


def listing(spec: Spec) -> Listing:
    return _passes().listing(spec)
