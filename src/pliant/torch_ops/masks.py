"""Makes a mask's planes or entries: directly from plain tensors, and otherwise through an operator."""

from typing import Any

import torch
from torch import Tensor

from ..compiler.binding import on_device
from ..compiler.dense import DenseMod, warn_untraceable
from ..compiler.ir.program import Extents
from ..compiler.trace import serial
from ..compiler.trace.tape import Trace, mask_inputs
from ..compiler.trace.tracer import Mod, trace
from ..errors import UntraceableError
from ..sparsity import lists
from ..sparsity.build import planes_of
from ..sparsity.entries import entries_from
from ..sparsity.tile_map import Pair, TileMap, clipped, pack_planes, tile_map_of
from ..torch_internals import are_plain, hidden_from_dynamo, is_transforming, is_zero, values_are_unknown
from . import operators
from .dispatch import check_local


def _is_direct(*tensors: Tensor) -> bool:
    return are_plain(tensors) and not is_transforming()


def as_planes(blocks: lists.Blocks, lengths: Pair) -> lists.Blocks:
    """Packs a mask's lists, as they are now, into planes."""
    tensors, block_size = lists.on_grid(blocks.tensors, lengths, blocks.block_size), blocks.block_size
    if _is_direct(*tensors):
        tiles = TileMap(lists.pack(tensors, lengths, block_size), lengths, clipped(block_size, lengths))
        return lists.Blocks((tiles.planes.flatten(2),), block_size, blocks.unbuilt, tiles)
    slices = torch.broadcast_shapes(*(x.shape[:2] for x in tensors))
    return lists.Blocks((operators.pack_lists(tensors, (*slices, *lengths), block_size),), block_size, blocks.unbuilt)


def as_entries(indices: Tensor, blocks: int) -> Tensor:
    is_direct = not torch.compiler.is_compiling() and _is_direct(indices)
    return entries_from(indices, blocks) if is_direct else operators.build_entries(indices, blocks)


def read_mask(mask: Any) -> tuple[TileMap, str]:
    """Returns a mask's blocks as they are now, at its own lengths, and which of its batch and heads were left out."""
    lists.check_is_mask(mask)
    if lists.is_indexed(mask):
        raise NotImplementedError("`plot` and `ContextParallel` need a block mask, and do not take an index mask")
    blocks = lists.blocks_of(mask, mask.seq_lengths)
    planes = (as_planes(blocks, mask.seq_lengths) if len(blocks.tensors) > 1 else blocks).tensors[0]
    return tile_map_of(planes, (*planes.shape[:2], *mask.seq_lengths), blocks.block_size, planes.device), blocks.unbuilt


@hidden_from_dynamo
def build(mask_mod: Mod, like: Tensor, extents: Extents, block_size: Pair, separate_full_blocks: bool) -> Tensor:
    """Returns flat planes on the device of `like`, expanded along the batch and the heads where the mod does not read
    them.
    """
    with torch.no_grad():
        try:
            traced = trace(None, mask_mod, torch.float32, like.device)
        except UntraceableError as error:
            warn_untraceable(error)
            planes = _build_uncompiled(mask_mod, like, extents, block_size)
        else:
            planes = _build_traced(on_device(traced, like.device), like, extents, block_size)
    if not separate_full_blocks:
        planes = planes * (torch.arange(planes.shape[2], device=planes.device) % 2 == 0)  # the live words alone
    return planes if not values_are_unknown() and extents[:2] == (1, 1) else planes.expand(*extents[:2], -1)


def _build_traced(traced: Trace, like: Tensor, extents: Extents, block_size: Pair) -> Tensor:
    if _is_direct(like, *traced.captures):
        mask = DenseMod(traced, extents, like.device)
        if not torch.is_inference_mode_enabled():
            return planes_of(mask, extents, block_size)
        with torch.inference_mode(False), torch.no_grad():  # a mask from an evaluation may be kept for training
            return planes_of(mask, extents, block_size)
    check_local(traced.captures)
    read = mask_inputs(traced.entries)
    slices = extents[0] if "b" in read else 1, extents[1] if "h" in read else 1
    traced = traced._replace(captures=tuple(x.detach() if x.requires_grad else x for x in traced.captures))
    return operators.build_planes(like, (*slices, *extents[2:]), block_size, *serial.dump(traced, like.device))


def _build_uncompiled(mask_mod: Mod, like: Tensor, extents: Extents, block_size: Pair) -> Tensor:
    if not values_are_unknown():
        return planes_of(DenseMod(mask_mod, extents, like.device), extents, block_size)
    padding = 0, -extents[3] % block_size[1], 0, -extents[2] % block_size[0]
    visible = torch.nn.functional.pad(build_dense(mask_mod, like, extents, False), padding)
    blocks = visible.unflatten(3, (-1, block_size[1])).unflatten(2, (-1, block_size[0]))
    return pack_planes(blocks.any((3, 5)), blocks.all((3, 5))).flatten(2)


@hidden_from_dynamo
def build_dense(mod: Mod, like: Tensor, extents: Extents, is_score_mod: bool) -> Tensor:
    device = like.device
    dense = DenseMod(mod, extents, device, torch.float32 if is_score_mod else None)
    torch.empty(extents, dtype=torch.bool, device=device)  # a result that cannot fit fails before memory is written
    positions = [torch.arange(n, device=device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(extents)]
    everywhere = torch.ones(extents if any(map(is_zero, extents)) else (), dtype=torch.bool, device=device)
    if is_score_mod:
        zero = torch.zeros((), dtype=torch.float32, device=device)
        visible = ~dense.score(zero, positions, everywhere).isneginf()
    else:
        visible, _ = dense.visibility(positions, everywhere)
    return visible.expand(extents).clone(memory_format=torch.contiguous_format)
