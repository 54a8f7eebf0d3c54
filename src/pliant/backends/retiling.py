"""Runs a pass on smaller blocks than its mask has, or with the tokens in another order, where that skips more.

The new blocks are those of the mod, joined with the mask's own, so lists that are at odds with their mod keep their
meaning. Under an order, a kernel's positions are places in a table of tokens, which its mods look up.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.binding import Mods
from ..compiler.ir.graph import BATCH, FALSE, HEAD, KEY, PROVEN, QUERY, Axis, Node, apply, cast, const, walk
from ..compiler.ir.program import Layout, Program
from ..compiler.passes.positions import in_order, position_part
from ..runtime import cuda
from ..sparsity import cuda_kernels
from ..sparsity.summaries import Geometry
from ..sparsity.tile_counts import TileCount
from ..sparsity.tile_map import WORD, Pair, TileMap
from ..sparsity.token_order import PATCH
from .spec import Inputs, Plan, Spec

_TOKENS, _PLANES = Layout(torch.int32, 1, True, False), Layout(torch.int32, 5, True, False)


def counts_for(spec: Spec) -> list[TileCount]:
    """Returns those of the spec's counts whose blocks can be made from the mask's."""
    sizes = spec.settings.block_size
    if sizes is None or spec.mask_slices is None or any(size % PATCH for size in sizes):
        return []
    axes = zip((Axis.BATCH, Axis.HEAD), spec.mask_slices, spec.extents, strict=False)
    has_own_slices = all(axis not in spec.program.visible.reads or slices == size for axis, slices, size in axes)
    return [count for count in spec.tile_counts if has_own_slices or not count.reads_tables]


def retiled(spec: Spec, count: TileCount | None) -> Spec:
    """Returns the spec that a back end plans, which has only that count."""
    if count is None:
        return spec._replace(tile_counts=())
    assert spec.settings.block_size is not None and spec.mask_slices is not None
    spec = spec._replace(tile_counts=(count,))
    if count.order is not None:
        program = _reading_tokens(spec.program, spec.block_size, tuple(size > 1 for size in spec.mask_slices or ()))
        return spec._replace(settings=spec.settings._replace(block_size=count.tile), program=program, order=count.order)
    sizes: Any = tuple(
        min(size, side) if size % side == 0 else PATCH for size, side in zip(spec.block_size, count.tile, strict=True)
    )
    return spec._replace(settings=spec.settings._replace(block_size=sizes))


def tokens_of(inputs: Inputs) -> Tensor:
    """Returns the table of tokens, from the inputs of a plan whose spec has an order."""
    return inputs.trace.captures[-2]


def has_fixed_visibility(spec: Spec) -> bool:
    """Whether it has an order, and its mask reads no tensor but those that come and go with its tile map."""
    slots = {node.value[0] for node in walk(spec.program.visible) if node.op in ("load", "size")}
    return spec.order is not None and min(slots) == len(spec.program.layouts) - 2


def around(plan: Plan, given: Spec, spec: Spec) -> Plan:
    """Returns a plan for the `given` spec, from one for its `retiled` spec."""
    if spec.order is None and spec.block_size == given.block_size:
        return plan
    if spec.tile_counts[0].reads_tables:
        return lambda inputs, *upstream: plan(inputs._replace(tiles=tiles_by_tables(spec, inputs)), *upstream)
    return _Retiled(plan, given, spec)


def tiles_by_tables(spec: Spec, inputs: Inputs) -> TileMap:
    """Returns the mask in a retiled spec's blocks. It is made for each call, since a table may have been edited."""
    assert inputs.tiles is not None
    geometry = Geometry(inputs.tiles.slices, spec.extents[2:], spec.block_size, spec.device)
    of_mod = TileMap(cuda_kernels.build_planes(spec.mods(inputs), geometry), *geometry[1:3])
    return cuda_kernels.retile(inputs.tiles, of_mod, True, None)


class _Made(NamedTuple):
    source: Any  # the mod and its numbers
    tiles: TileMap
    captures: tuple[Tensor, ...]


class _Retiled:
    def __init__(self, plan: Plan, given: Spec, spec: Spec) -> None:
        self.plan, self.spec = plan, spec
        self.mod = _position_mod(given.program, spec.order is not None)
        self.is_whole_mod = position_part(given.program.visible) is given.program.visible
        self.places = [spec.parameter_places[node.value] for node in walk(self.mod.visible) if node.op == "parameter"]

    def __call__(self, inputs: Inputs, *upstream: Any) -> Any:
        spec, trace = self.spec, inputs.trace
        assert inputs.tiles is not None
        source = self.mod, self.is_whole_mod, [trace.numbers[place] for place in self.places]
        with cuda.Stream(spec.device) as stream:
            kept, key = inputs.tiles.schedules(stream.capture), (spec.order, spec.block_size, stream.handle)
        made = kept.get(key)
        if made is None or made.source != source:
            with torch.inference_mode(False):  # or the new tile map could keep no schedules
                made = kept[key] = _Made(source, *self._make(inputs.tiles, spec.mods(inputs)))
        trace = trace.reading((*trace.captures, *made.captures))
        return self.plan(inputs._replace(tiles=made.tiles, trace=trace), *upstream)

    def _make(self, given: TileMap, mods: Mods) -> tuple[TileMap, tuple[Tensor, ...]]:
        spec = self.spec
        tokens = None if spec.order is None else spec.order.tokens(spec.device)
        geometry = Geometry((1, 1), spec.extents[2:], spec.block_size, spec.device)
        of_mod = cuda_kernels.build_planes(
            Mods(self.mod, () if tokens is None else (tokens,), mods.parameters), geometry
        )
        tiles = cuda_kernels.retile(given, TileMap(of_mod, *geometry[1:3]), self.is_whole_mod, tokens)
        return tiles, () if tokens is None else (tokens, given.planes)


@functools.lru_cache(maxsize=1024)
def _position_mod(program: Program, is_ordered: bool) -> Program:
    """Returns the part of the mask that positions decide, which reads no capture but any table of tokens."""
    return _mask_alone(position_part(program.visible), program.parameter_types, is_ordered)


@functools.lru_cache(maxsize=1024)
def _mask_alone(visible: Node, parameter_types: tuple[torch.dtype, ...], is_ordered: bool) -> Program:
    if is_ordered:
        exist, (visible,) = in_order([visible], slot=0)
        visible = exist & visible
    layouts = (_TOKENS,) if is_ordered else ()
    return Program(const(0, torch.float32), visible, FALSE, visible.reads, False, layouts, parameter_types)


@functools.lru_cache(maxsize=1024)
def _reading_tokens(program: Program, block_size: Pair, is_sliced: tuple[bool, ...]) -> Program:
    """A tile now covers given blocks of any kinds, so the mask looks those up too."""
    slot = len(program.layouts)
    live, full = (_bit_of_block(slot + 1, plane, block_size, is_sliced) for plane in range(2))
    exist, (score, visible) = in_order([program.score, live & (full | program.visible)], slot)
    layouts = *program.layouts, _TOKENS, _PLANES
    return dataclasses.replace(program, score=score, visible=exist & visible, layouts=layouts)


def _bit_of_block(slot: int, plane: int, block_size: Pair, is_sliced: tuple[bool, ...]) -> Node:
    def divided(op: str, x: Node, divisor: int) -> Node:
        return Node(op, torch.int32, (cast(x, torch.int32), const(divisor, torch.int32)), PROVEN)

    row, column = (divided("floordiv", x, size) for x, size in zip((QUERY, KEY), block_size, strict=True))
    slices = [x if is_read else const(0, x.dtype) for x, is_read in zip((BATCH, HEAD), is_sliced, strict=True)]
    indices = *slices, row, divided("floordiv", column, WORD), const(plane, torch.int32)
    word = Node("load", torch.int32, indices, (slot, torch.int32))
    return apply("ne", apply("shr", word, divided("mod", column, WORD)) & 1, 0)
