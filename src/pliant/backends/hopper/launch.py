"""What the launches of all three attention kernels have in common: the operands, the schedule and the mask."""

from typing import Any

import torch
from torch import Tensor

from ...compiler.render.c import pack_captures
from ...runtime import cuda
from ...runtime.structs import within
from ...sparsity.tile_map import TileMap, ceil_div
from .. import dropout, retiling
from ..spec import Inputs, Spec
from .config import consumers_of, heads_of
from .mask_bits import BYTES_PER_THREAD, mask_bits_shape
from .schedule import Schedule, ticket_for
from .search import Loaded
from .tensor_maps import Boxes, TensorMaps, order_members
from .tile_lists import TileLists, slice_steps

STORED_ROWS = 16  # a warp writes its own rows of a result
_MASK_BITS_BLOCKS = 4096


class Launch:
    """A kernel with all the arguments that a spec fixes.

    Args:
        boxes: of each tensor besides the query, the key and the value, or in their place.
        own: the fixed arguments that this kernel alone has.
    """

    def __init__(self, spec: Spec, loaded: Loaded, schedule: Schedule, boxes: Boxes, own: dict[str, Any]) -> None:
        self.spec, (kernel, config, *_), self.lists = spec, loaded, TileLists(spec, loaded.config)
        self.has_captures = bool(spec.program.layouts or spec.parameter_places)
        keys = {"key": (spec.key, config.tile_keys), "value": (spec.value, config.tile_keys)}
        self.maps = TensorMaps(spec, {"query": (spec.query, heads_of(config), config.tile_queries), **keys, **boxes})
        fixed = {
            **self.maps.fixed,
            **order_members(spec),
            **within("schedule", **schedule._asdict()),
            **({} if "schedule.takes" in own else within("schedule", falls_back=0, takes=0)),
            **within("args", heads_per_kv_head=spec.group, kv_batch_step=spec.key.shape[0] > 1),
            **({} if spec.has_dropout else within("dropout", seeds=0, keep_below=0, gain=1)),
            **({} if self.has_captures else {"masking.captures": b""}),
            **self.lists.fixed,
            **own,
        }
        fixed |= self._plan_mask_bits(loaded, fixed)
        room = loaded.resident_blocks * cuda.card(spec.device.index).multiprocessors
        self.launch = kernel.bound(min(schedule.items, room), fixed)

    def _plan_mask_bits(self, loaded: Loaded, fixed: dict[str, Any]) -> dict[str, Any]:
        """Returns the fixed members of `MaskBits`."""
        (_, config, module, _), outer, inner = loaded, self.lists.outer, self.lists.inner
        batch, heads, capacity = mask_bits_shape(self.spec, config, outer * inner)
        members = within("mask_bits", **slice_steps(batch, heads), capacity=capacity)
        self.bits_bytes = batch * heads * capacity * BYTES_PER_THREAD * consumers_of(config)
        if not self.bits_bytes:
            return members | {"mask_bits.bits": 0}
        self.bits_name = (config, self.bits_bytes) if retiling.has_fixed_visibility(self.spec) else None
        blocks_per_outer = min(inner, ceil_div(_MASK_BITS_BLOCKS, batch * heads * outer))
        kernel, sizes = (
            module.kernel("evaluate_mask_bits", consumers_of(config)),
            {"heads": heads, "blocks_per_outer": blocks_per_outer},
        )
        self.evaluate_bits = kernel.bound(batch * heads * outer * blocks_per_outer, fixed | members | sizes)
        return members

    def __call__(self, stream: cuda.Stream, inputs: Inputs, values: dict[str, Any]) -> None:
        """Adds the common arguments to `values`. Each buffer has a name here, so that it lasts until the launch."""
        query, key, value, _, seeds, mask, _, dropout_p, _, tiles, trace = inputs
        values["schedule.ticket"], _ticket = ticket_for(stream)
        values["query.address"] = query.data_ptr()
        values["key.address"] = key.data_ptr()
        values["value.address"] = value.data_ptr()
        if self.has_captures:
            parameters = [trace.numbers[place] for place in self.spec.parameter_places]
            values["masking.captures"] = pack_captures(trace.captures, parameters)
        if seeds is not None:
            values["dropout.seeds"] = seeds.data_ptr()
            values["dropout.keep_below"], values["dropout.gain"] = (
                dropout.keep_below(dropout_p),
                dropout.gain(dropout_p),
            )
        if tiles is not None:
            pointers, _lists = self.lists.of(tiles, stream)
            values |= pointers
            if self.bits_bytes:
                _bits = self._mask_bits(stream, tiles, values)
        elif mask is not None:
            values["blocks.entries"] = mask.data_ptr()
        if self.spec.order is not None:
            values = values | self.maps.fill(values) | {"order.tokens": retiling.tokens_of(inputs).data_ptr()}
        self.launch(stream, values)

    def _mask_bits(self, stream: cuda.Stream, tiles: TileMap, values: dict[str, Any]) -> Tensor:
        """Under an order the bits take long to find, so they stay with the tile map if nothing else can change them."""
        kept, name = {} if self.bits_name is None else tiles.schedules(stream.capture), (self.bits_name, stream.handle)
        bits = kept[name] if name in kept else tiles.planes.new_empty(self.bits_bytes, dtype=torch.uint8)
        values["mask_bits.bits"] = bits.data_ptr()
        if name not in kept:
            self.evaluate_bits(stream, values)
            kept[name] = bits
        return bits
