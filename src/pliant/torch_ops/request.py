"""A call whose mods have been traced, and the two ways to run it: straight to a back end, or through an operator."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import Dropout, Outputs, Problem, Upstream
from ..compiler import serial
from ..compiler.graph import Axis
from ..compiler.program import Program, bind, on_device
from ..compiler.tape import Trace
from ..sparsity import kept
from ..sparsity.lists import Blocks
from ..sparsity.tile_map import tile_map_of
from ..torch_internals import is_lazy, is_observed
from . import operators

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether nobody needs to see the operator, which costs as much host time as all the rest of a call."""
    return _PLAIN_TYPES.issuperset(map(type, tensors)) and not is_observed() and not any(map(is_lazy, tensors))


def check_local(tensors: Iterable[Tensor]) -> None:
    if any(hasattr(tensor, "device_mesh") for tensor in tensors):
        raise TypeError(
            "pliant works on local tensors, and got a DTensor. Wrap the call in "
            "torch.distributed.tensor.experimental.local_map."
        )


def check_unbuilt(unbuilt: str, reads: Axis, batch: int, heads: int) -> None:
    for axis, argument, size in (Axis.BATCH, "B", batch), (Axis.HEAD, "H", heads):
        if argument in unbuilt and axis in reads and size > 1:
            index = argument.lower()
            raise ValueError(
                f"mask_mod reads `{index}`, but the mask was created with {argument}=None, so its blocks hold for "
                f"{index}=0 alone. Pass {argument}={size} to create_block_mask."
            )


@functools.lru_cache(maxsize=1024)
def _check_program(unbuilt: str, program: Program, batch: int, heads: int) -> None:
    check_unbuilt(unbuilt, program.visible.reads | program.poisoned.reads, batch, heads)


def resolve_scale(scale: float | None, width: int) -> float:
    return (width or 1) ** -0.5 if scale is None else scale


class Request(NamedTuple):
    """Its sizes and numbers may be symbolic, and its tensors fake or wrapped by a transform.

    Attributes:
        blocks: as planes.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    trace: Trace
    blocks: Blocks | None
    wants_max: bool
    options: Mapping[str, Any]
    dropout: Dropout | None = None
    sinks: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The query, the key, the value, the captures, and then the sinks and the seeds if it has them."""
        tensors = self[:3] + self.trace.captures
        if self.sinks is not None:
            tensors += (self.sinks,)
        return tensors if self.dropout is None else (*tensors, self.dropout.seeds)

    @property
    def planes(self) -> Tensor | None:
        return None if self.blocks is None else self.blocks.tensors[0]

    def problem(self) -> Problem:
        """For plain tensors only."""
        query, key, value, scale, trace, blocks, wants_max, options, dropout, sinks = self
        batch, heads, q_len, width = query.shape
        extents = batch, heads, q_len, key.shape[2]
        mods, tiles = bind(trace, extents), None
        if blocks is not None:
            tiles = blocks.tiles or tile_map_of(blocks.tensors[0], extents, blocks.block_size, query.device)
            _check_program(blocks.unbuilt, mods.program, batch, heads)
        if dropout is not None:
            dropout = dropout._replace(seeds=dropout.seeds.contiguous())
        scale, sinks = resolve_scale(scale, width), None if sinks is None else sinks.contiguous()
        return Problem(query, key, value, scale, mods, trace, tiles, wants_max, options, dropout, sinks)

    def forward(self) -> Outputs:
        if self._is_plain():
            return dispatch.forward(self.problem())
        check_local(self.trace.captures)
        out, lse, max_scores = operators.attention(*self._arguments())
        return Outputs(out, lse, max_scores if self.wants_max else None)

    def backward(self, upstream: Upstream) -> tuple[Tensor, ...]:
        """The gradients of the query, the key, the value, each trained capture, and the sinks if they are trained."""
        if self._is_plain() and are_plain([x for x in upstream[:4] if isinstance(x, Tensor)]):
            query, key, value, captures, sinks = dispatch.backward(self.problem(), upstream)
            return (query, key, value, *captures) if sinks is None else (query, key, value, *captures, sinks)
        return tuple(operators.attention_backward(*upstream[:5], *self._arguments(), upstream.trains_sinks))

    def _is_plain(self) -> bool:
        blocks = self.blocks
        return are_plain((*self.tensors, *blocks.tensors) if blocks else self.tensors) and not self.query.is_meta

    def _arguments(self) -> tuple[Any, ...]:
        block_size, unbuilt = ((), "") if self.blocks is None else self.blocks[1:3]
        options = {name: x if isinstance(x, str | bool) else int(x) for name, x in self.options.items()}
        settings = json.dumps({"options": options, "unbuilt": unbuilt, "wants_max": self.wants_max})
        program, dropout = serial.dump(self.trace, self.query.device), self.dropout or (None, 0, 1.0)
        return *self[:3], self.planes, block_size, *program, self.scale, settings, self.sinks, *dropout

    @classmethod
    def from_arguments(cls, *arguments: Any) -> "Request":
        query, key, value, planes, block_size, *program, scale, text = arguments[: operators.SINKS]
        sinks, dropout = _sinks_and_dropout(*arguments[operators.SINKS :])
        settings, trace = _parsed(text), on_device(serial.load(serial.Serial(*program)), query.device)
        blocks = None
        if planes is not None:
            tiles = tile_map_of(planes, (*query.shape[:3], key.shape[2]), block_size, query.device)
            blocks = Blocks((planes,), block_size, settings["unbuilt"], kept.find(tiles))
        return cls(query, key, value, scale, trace, blocks, settings["wants_max"], settings["options"], dropout, sinks)


def _sinks_and_dropout(
    sinks: Tensor | None = None, seeds: Tensor | None = None, keep_below: int = 0, gain: float = 1.0
) -> tuple[Tensor | None, Dropout | None]:
    """The dispatcher leaves out trailing arguments that equal the schema's defaults."""
    return sinks, None if seeds is None else Dropout(seeds, keep_below, gain)


_parsed = functools.lru_cache(maxsize=256)(json.loads)
