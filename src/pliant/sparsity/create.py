"""`create_block_mask` and `create_mask`."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor

from ..compiler.bounds import MAX_LENGTH
from ..compiler.dense import DenseMod
from ..compiler.graph import Axis
from ..compiler.program import Extents
from ..errors import ModError
from .block_mask import BlockMask
from .build import build_planes
from .combinators import MaskMod, ScoreMod
from .summaries import Geometry
from .tile_map import Pair, TileMap, as_pair, clipped

Device = torch.device | str | int | None


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device = None,
    BLOCK_SIZE: int | Pair = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Finds exactly which blocks of the score matrix `mask_mod(b, h, q_idx, kv_idx)` hides, shows, or shows in part.

    Args:
        B, H: the batch size and the number of query heads, or None if `mask_mod` does not depend on it.
        device: by default the accelerator, if there is one.
        BLOCK_SIZE: any positive size, or a pair for queries and keys.
        separate_full_blocks: if false, every block that is not hidden counts as partial.
        _compile, compute_dq_write_order, dq_kv_order: accepted for FlexAttention's sake, and without effect.
    """
    if _argument_count(mask_mod) == 5:
        raise ModError("create_block_mask needs a mask_mod(b, h, q_idx, kv_idx), and got a function of five arguments")
    extents, device, block_size = _extents(B, H, Q_LEN, KV_LEN), _resolve(device), as_pair(BLOCK_SIZE)
    with torch.no_grad():
        mask = DenseMod(mask_mod, extents, device)
        reads = mask.reads()
        slices = extents[0] if Axis.BATCH in reads else 1, extents[1] if Axis.HEAD in reads else 1
        lengths = extents[2:]
        planes = build_planes(mask, Geometry(slices, lengths, clipped(block_size, (Q_LEN + 1, KV_LEN + 1)), device))
    if not separate_full_blocks:
        planes[..., 1] = 0
    tiles = TileMap(planes, lengths, clipped(block_size, lengths))
    result = BlockMask._from_tiles(tiles, extents[:2], block_size, mask_mod, separate_full_blocks)
    result._unbuilt_axes = reads & ((Axis.BATCH if B is None else Axis.NONE) | (Axis.HEAD if H is None else Axis.NONE))
    return result


def create_mask(
    mod_fn: ScoreMod | MaskMod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Device = None
) -> Tensor:
    """The dense bool `[B, H, Q_LEN, KV_LEN]` of a mask mod, or of where a score mod does not give `-inf`."""
    extents, device = _extents(B, H, Q_LEN, KV_LEN), _resolve(device)
    positions = [torch.arange(n, device=device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(extents)]
    everywhere = torch.ones(extents if 0 in extents else (), dtype=torch.bool, device=device)
    if _argument_count(mod_fn) == 5:
        zero = torch.zeros((), dtype=torch.float32, device=device)
        visible = ~DenseMod(mod_fn, extents, device, zero.dtype).score(zero, positions, everywhere).isneginf()
    else:
        visible, _ = DenseMod(mod_fn, extents, device).visibility(positions, everywhere)
    return visible.expand(extents).clone(memory_format=torch.contiguous_format)


def _extents(batch: int | None, heads: int | None, q_len: int, kv_len: int) -> Extents:
    sizes = [1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len]
    batch, heads, q_len, kv_len = sizes = list(map(operator.index, sizes))
    if not all(0 <= size <= MAX_LENGTH for size in sizes):
        raise ValueError(f"B, H, Q_LEN and KV_LEN must lie between 0 and {MAX_LENGTH}, got {sizes}")
    return batch, heads, q_len, kv_len


def _resolve(device: Device) -> torch.device:
    """With its index, as a tensor reports it."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return torch.empty(0, device=device).device


def _argument_count(mod: Any) -> int:
    """Of positional arguments without a default."""
    parameters = inspect.signature(mod.forward if isinstance(mod, torch.nn.Module) else mod).parameters.values()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
