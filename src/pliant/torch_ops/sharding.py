"""Attention on DTensors that are sharded by batch or heads. Each rank attends with its own part of the query."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..backends.spec import Inputs, Outputs, Settings
from ..compiler.trace.tracer import Mod
from ..sparsity.tile_map import ceil_div
from .unbacked import empty_in_order_of


class Sharding:
    """The batch entries and heads that this rank has of a query."""

    def __init__(self, query: Any) -> None:
        self.query, self.mesh, self.placements = query, query.device_mesh, query.placements
        if not all(x.is_replicate() or (type(x) is Shard and x.dim < 2) for x in self.placements):
            raise NotImplementedError(
                f"a DTensor query must be replicated, or sharded by batch or heads, and it is {self.placements}. "
                "Redistribute it, or shard the sequence with pliant.distributed.ContextParallel."
            )
        self.batch, self.heads = self._own(0), self._own(1)

    def _splits(self, dim: int) -> list[int]:
        """Returns the dimensions of the mesh that shard `dim`."""
        return [axis for axis, placement in enumerate(self.placements) if placement.is_shard(dim)]

    def _own(self, dim: int) -> slice:
        start, stop = 0, self.query.shape[dim]
        for axis in self._splits(dim):
            chunk = ceil_div(stop - start, self.mesh.size(axis))
            start = min(start + chunk * self.mesh.get_local_rank(axis), stop)
            stop = min(start + chunk, stop)
        return slice(start, stop)

    def shifted(self, mod: Any) -> Mod | None:
        """Returns a score mod or a mask mod of local indices, given one of global indices."""

        def local_mod(*arguments: Any) -> Any:
            *score, b, h, q_idx, kv_idx = arguments
            return mod(*score, b + self.batch.start, h + self.heads.start, q_idx, kv_idx)

        local_mod.func = mod  # type: ignore[attr-defined]  # for errors to name, as a partial's is
        return None if mod is None else local_mod

    def local_settings(self, settings: Settings) -> Settings:
        """A mask that was built for one head is wrong for several, even if this rank has only one."""
        sharded = [name for dim, name in enumerate("bh") if self._splits(dim) and self.query.shape[dim] > 1]
        return settings._replace(unbuilt="".join(x.lower() if x.lower() in sharded else x for x in settings.unbuilt))

    def local_inputs(self, inputs: Inputs) -> Inputs:
        is_shared = inputs.tiles is not None and inputs.tiles.slices == (1, 1)
        return inputs._replace(
            query=self._local(inputs.query, self.placements),
            key=self._local_keys(inputs.key),
            value=self._local_keys(inputs.value),
            sinks=None if inputs.sinks is None else self._whole(inputs.sinks)[self.heads],
            seeds=None if inputs.seeds is None else inputs.seeds[self.batch, self.heads],
            mask=None if inputs.mask is None else self._local_mask(inputs.mask, inputs.key.shape[1]),
            tiles=inputs.tiles if is_shared else None,
            trace=inputs.trace._replace(captures=tuple(map(self._whole, inputs.trace.captures))),
        )

    def _local_mask(self, mask: Tensor, kv_heads: int) -> Tensor:
        """An index mask may have a list for each head of keys, and is then split as `_local_keys` splits those."""
        mask, group = mask if mask.shape[0] == 1 else mask[self.batch], self.query.shape[1] // mask.shape[1]
        if mask.shape[1] == 1:
            return mask
        if self._is_aligned(kv_heads):
            return mask[:, self.heads.start // group : self.heads.stop // group]
        return mask[:, self._own_heads(mask.device) // group]

    def _is_aligned(self, kv_heads: int) -> bool:
        return kv_heads == self.query.shape[1] or kv_heads % math.prod(map(self.mesh.size, self._splits(1))) == 0

    def _own_heads(self, device: torch.device) -> Tensor:
        return torch.arange(self.heads.start, self.heads.stop, device=device)

    def _local_keys(self, x: Tensor) -> Tensor:
        """Keys are sharded as the query is, unless they broadcast, or a group of heads would span two ranks."""
        (batch, heads), kv_heads = self.query.shape[:2], x.shape[1]
        is_aligned = self._is_aligned(kv_heads)
        follows = x.shape[0] == batch, is_aligned
        local = self._local(x, [p if p.is_shard() and follows[p.dim] else Replicate() for p in self.placements])
        if is_aligned or kv_heads == 1:
            return local
        return local.index_select(1, self._own_heads(local.device) // (heads // kv_heads))

    def _whole(self, x: Tensor) -> Tensor:
        """Returns all of a tensor. A plain one counts as replicated, and so gets its whole gradient on each rank."""
        replicated = [Replicate()] * self.mesh.ndim
        if not isinstance(x, DTensor):
            if not x.requires_grad:
                return x
            x = DTensor.from_local(x, self.mesh, replicated, run_check=False)
        return self._local(x, replicated)

    def _local(self, x: Any, placements: Sequence[Placement]) -> Tensor:
        if x.device_mesh != self.mesh:
            raise ValueError(f"all DTensors of a call must be on the query's mesh, {self.mesh}; got {x.device_mesh}")
        # Where the query is sharded and `x` is not, each rank computes a part of the gradient.
        pairs = zip(placements, self.placements, strict=True)
        of_gradient = [own if own == query else Partial() for own, query in pairs]
        return x.redistribute(placements=placements).to_local(grad_placements=of_gradient)

    def distributed(self, outputs: Outputs) -> Outputs:
        like = torch.empty_strided(self.query.shape, self.query.stride(), device="meta")
        out = self._global(outputs.out, empty_in_order_of(like, (*like.shape[:3], outputs.out.shape[3])))
        rows = like.new_empty(like.shape[:3])
        return Outputs(out, *[None if x is None else self._global(x, rows) for x in outputs[1:]])

    def _global(self, local: Tensor, like: Tensor) -> Tensor:
        return DTensor.from_local(local, self.mesh, self.placements, shape=like.shape, stride=like.stride())
