"""`ContextParallel`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention.flex_attention import BlockMask

from ..attention import check_call
from ..backends.stored_keys import as_plain
from ..errors import LengthMismatchError
from ..options import AuxRequest, FlexKernelOptions, as_requested
from ..sparsity.combinators import ScoreMod
from ..torch_ops.dispatch import check_local
from ..torch_ops.masks import read_mask
from ..torch_ops.tracing import Call
from .agreement import Facts, on_device, together
from .assignment import assign
from .global_mask import check_lists, checksum
from .passes import Attention
from .shard import shard_of


class ContextParallel:
    """Shards a sequence over a group's ranks so that one mask's work is balanced, and attends across them.

    Make one for each mask, and use it in every layer. All the ranks make it, and call `flex_attention` and `unshard`,
    together. If one of them fails there, or they disagree, all of them raise.

    Args:
        block_mask: of the whole sequence, and the same on every rank. Its blocks are read once, here.
        group: a process group or a one-dimensional `DeviceMesh`. By default, all the ranks.
    """

    def __init__(self, block_mask: BlockMask, group: dist.ProcessGroup | DeviceMesh | None = None) -> None:
        self._group = _process_group(group)
        # One that is made in inference mode may be kept for training.
        with contextlib.ExitStack() as outer, together(self._group, None) as facts, torch.inference_mode(False):
            tiles, unbuilt = read_mask(block_mask)
            outer.enter_context(on_device(tiles.planes.device))
            check_lists(tiles)
            self._shape, self._mask_mod = (1, 1, *block_mask.shape)[-4:], block_mask.mask_mod
            self._lengths, self._device = tiles.lengths, tiles.planes.device
            self._shard = shard_of(assign(tiles, self._group.size()), self._group.rank(), tiles, unbuilt)
            self._facts = {
                "the mask's shape": self._shape,
                "the mask's block size": tiles.block_size,
                "the mask's blocks, by checksum": checksum(tiles.planes),
            }
            facts.update(self._facts)

    def shard(self, whole: Tensor, dim: int) -> Tensor:
        """Returns this rank's tokens along `dim`, in ascending order. `dim` has the queries' or the keys' length.

        The shard of `torch.arange(length)` is their global positions.
        """
        if whole.shape[dim] not in self._lengths:
            raise LengthMismatchError(
                f"dimension {dim} of shape {tuple(whole.shape)} is not one of the mask's lengths, {self._lengths}"
            )
        is_query = whole.shape[dim] == self._lengths[0]
        positions = self._shard.query_positions if is_query else self._shard.key_positions
        return whole.index_select(dim, positions.to(whole.device))

    @torch.compiler.disable
    def unshard(self, local: Tensor, dim: int) -> Tensor:
        """All-gathers the ranks' queries along `dim` into the whole tensor. It is differentiable."""
        positions = self._shard.query_positions
        with together(self._group, self._device) as facts:
            self._check_local("the tensor", local, dim, positions)
            shape = list(local.shape)
            shape[dim] = self._lengths[0]
            whole = local.new_zeros(shape).index_copy(dim, positions.long(), local)
            facts.update(self._facts, shape=shape, dtype=whole.dtype, requires_grad=whole.requires_grad)
        return _SumOverRanks.apply(whole, self._group)

    @torch.compiler.disable
    def flex_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: ScoreMod | None = None,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        kernel_options: FlexKernelOptions | None = None,
        return_aux: AuxRequest | None = None,
        dropout_p: float = 0.0,
        sinks: Tensor | None = None,
        softmax: bool = True,
        quantize: bool = False,
    ) -> Any:
        """Runs `pliant.flex_attention` on this rank's shards, and returns its shard of the result.

        Mods see global positions. A capture gets the gradient that comes through this rank's queries, and so do the
        sinks, so they are reduced across ranks like any other parameter. Every rank must run the backward pass, if one
        does. Dropout is independent across ranks, even if they share a seed.
        """
        with together(self._group, self._device) as facts:
            arguments = query, key, value, score_mod, None, scale, enable_gqa, False, kernel_options
            call = as_plain(check_call(*arguments, return_aux, dropout_p, sinks, softmax, quantize))
            attention = Attention(self._checked(call), self._lengths, self._shard, self._group)
            facts.update(self._facts | _facts_of(attention))
        with together(self._group, self._device):
            outputs = attention.run()
        return as_requested(outputs, query.dtype, False, return_aux)

    def _checked(self, call: Call) -> Call:
        self._check_local("query", call.query, 2, self._shard.query_positions)
        self._check_local("key", call.key, 2, self._shard.key_positions)
        if any(size not in (1, full) for size, full in zip(self._shape[:2], call.query.shape[:2], strict=True)):
            raise ValueError(
                f"block_mask must have the query's batch size and heads, or 1: it has shape {self._shape}, and the "
                f"query {tuple(call.query.shape)}"
            )
        blocks = self._shard.stages[0].blocks
        settings = call.settings._replace(
            wants_lse=True, block_size=blocks.block_size, unbuilt=blocks.unbuilt, has_all_keys=False
        )
        return call._replace(mask_mod=self._mask_mod, settings=settings)

    def _check_local(self, name: str, x: Tensor, dim: int, positions: Tensor) -> None:
        check_local([x])
        if x.shape[dim] != len(positions):
            raise LengthMismatchError(
                f"this rank holds {len(positions)} tokens, but {name} has shape {tuple(x.shape)}, with "
                f"{x.shape[dim]} in dimension {dim}. Take a rank's tokens with `shard`."
            )
        if x.device != self._device:
            raise ValueError(f"{name} must be on the mask's device, {self._device}, and is on {x.device}")


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. It works in place, since a rank that failed to allocate would not join it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        ctx.mark_dirty(x)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad.clone(memory_format=torch.contiguous_format), ctx.group), None


def _process_group(group: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("ContextParallel needs torch.distributed.init_process_group to have been called")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'the mesh has {group.ndim} dimensions. Pass the one for the sequence, as in mesh["cp"].')
        return group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a DeviceMesh, or a process group that this rank is in; got {group!r}")
    return group


def _facts_of(attention: Attention) -> Facts:
    """Returns what decides a rank's collectives and their sizes."""
    query, key, value = tensors = attention.call[:3]
    but_length = lambda x: (*x.shape[:2], x.shape[3])
    trained = [x.requires_grad and torch.is_grad_enabled() for x in (*tensors, *attention.captures)]
    return {
        "the query's batch size, heads and head size": but_length(query),
        "the key's batch size, heads and head size": but_length(key),
        "the value's batch size, heads and head size": but_length(value),
        "the dtype": query.dtype,
        "softmax": attention.call.settings.softmax,
        "whether the mods can be compiled": attention.inputs is not None,
        "whether query, key, value and any capture need a gradient": (*trained[:3], any(trained[3:])),
    }
