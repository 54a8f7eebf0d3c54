"""Checks the tensors that describe a packed batch. Values are checked only where reading them is free."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ragged import can_read

_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


class Sequences(NamedTuple):
    """A packed batch, as FlashAttention describes it."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor | None
    block_table: Tensor | None
    seqused_k: Tensor | None

    def check_types(self) -> None:
        if self.block_table is None and self.cu_seqlens_k is None:
            raise ValueError("the keys need either cu_seqlens_k, or block_table and seqused_k")
        if self.block_table is not None and (self.cu_seqlens_k is not None or self.seqused_k is None):
            raise ValueError("with block_table, seqused_k gives the sequences' lengths, and cu_seqlens_k must be None")
        for name, x in zip(self._fields, self, strict=True):
            if x is not None or name == "cu_seqlens_q":
                _check_integers(name, x, 2 if name == "block_table" else 1)
        count = len(self.cu_seqlens_q) - 1
        if count < (1 if self.block_table is None else 0):
            raise ValueError(f"cu_seqlens_q must be a vector of two or more integers, got {count + 1}")
        if self.cu_seqlens_k is not None and len(self.cu_seqlens_k) != count + 1:
            found = f"{count + 1} and {len(self.cu_seqlens_k)}"
            raise ValueError(f"cu_seqlens_q and cu_seqlens_k must have one length, got {found}")
        for name, x in ("block_table", self.block_table), ("seqused_k", self.seqused_k):
            if x is not None and len(x) != count:
                raise ValueError(f"{name} must have an entry for each of the {count} sequences, got {tuple(x.shape)}")

    def at_least_one(self) -> "Sequences":
        """Returns a batch of no sequences as one of an empty sequence, so that padding has one to be counted with."""
        if self.block_table is None or len(self.block_table):
            return self
        edges = self.cu_seqlens_q
        return Sequences(edges.repeat(2), None, self.block_table.new_zeros((1, 1)), edges.new_zeros(1))

    def check_tensors(self, query: Any, key: Any, value: Any) -> None:
        for x in query, key, value:
            if not isinstance(x, Tensor):
                raise TypeError(f"query, key and value must be tensors, got {type(x).__name__}")
        is_paged = self.block_table is not None
        if query.dim() != 3 or key.dim() != 3 + is_paged or key.shape[:-1] != value.shape[:-1]:
            layout = "pages, page size" if is_paged else "tokens"
            raise ValueError(
                f"query must be [tokens, heads, head size], and key and value both [{layout}, heads, head size]; "
                f"got {[tuple(x.shape) for x in (query, key, value)]}"
            )
        if is_paged and 0 in key.shape[:2]:
            raise ValueError(f"the pool needs at least one page of at least one slot, got key {tuple(key.shape)}")

    def query_edges(self, query: Tensor) -> Tensor:
        return _checked_edges("cu_seqlens_q", self.cu_seqlens_q, query)

    def key_edges(self, key: Tensor) -> Tensor:
        assert self.cu_seqlens_k is not None
        return _checked_edges("cu_seqlens_k", self.cu_seqlens_k, key)

    def used_lengths(self, room: Tensor | int, device: torch.device) -> Tensor:
        """Returns `seqused_k`, for sequences that have `room` slots each."""
        assert self.seqused_k is not None
        lengths = self.seqused_k.to(device, torch.int64)
        if can_read(device) and ((lengths < 0) | (lengths > room)).any():
            most = room.tolist() if isinstance(room, Tensor) else room
            raise ValueError(f"seqused_k must be from 0 to a sequence's {most} slots, got {lengths.tolist()}")
        return lengths.clamp(min=0)


def _check_integers(name: str, x: Any, dimensions: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != dimensions or x.dtype not in _INTEGERS:
        form = "a vector of" if dimensions == 1 else "[sequences, pages] of"
        raise ValueError(f"{name} must be {form} integers, got {x.dtype} {tuple(x.shape)}")


def _checked_edges(name: str, edges: Tensor, tokens: Tensor) -> Tensor:
    if can_read(edges.device) and (edges[0] != 0 or int(edges[-1]) > len(tokens) or (edges[1:] < edges[:-1]).any()):
        raise ValueError(f"{name} must rise from 0 to at most the {len(tokens)} tokens, got {edges.tolist()}")
    return edges.to(tokens.device, torch.int32).contiguous()
