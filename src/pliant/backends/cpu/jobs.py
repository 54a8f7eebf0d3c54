"""Fills in the C++ `Job` of a pass."""

from typing import Any

from ...compiler.render.c import pack_captures
from ...runtime.structs import Layout, Values, within
from ...sparsity.tile_map import WORD, ceil_div, grid_of
from .. import dropout
from ..spec import Inputs, Spec, address_of
from ..tensor_spec import TensorSpec, contiguous
from . import sources
from .partition import Lists, Partition, Shape


def problem(spec: Spec, shape: Shape, partition: Partition) -> dict[str, Any]:
    """Returns the members of `Problem` that the spec decides."""
    is_indexed = spec.settings.is_indexed
    mask = sources.mask_function(spec.program, is_indexed) if spec.mask_slices or is_indexed else 0
    score = sources.score_function(spec.program, spec.scale_is_positive, is_indexed)
    return {
        **within("problem", **shape._asdict(), **partition._asdict(), mask=mask, score=score),
        **_planes(spec),
        **_entries(spec, shape),
        **steps(query=spec.query, key=spec.key, value=spec.value),
    }


def _planes(spec: Spec) -> dict[str, int]:
    (rows, columns), (q_size, kv_size) = grid_of(spec.extents[2:], spec.block_size), spec.block_size
    batch, head, row, _ = contiguous(*spec.mask_slices or (1, 1), rows, ceil_div(columns, WORD)).steps
    return within("planes", batch_step=batch, head_step=head, row_step=row, q_size=q_size, kv_size=kv_size)


def _entries(spec: Spec, shape: Shape) -> dict[str, int]:
    batch, head, _, _ = contiguous(*spec.entries or (1, 1, 1, 1)).steps
    heads, count, size = shape.lists or Lists(1, 0, 1)
    return within("entries", batch_step=batch, head_step=head, count=count, heads_per_list=heads, block_size=size)


def steps(**layouts: TensorSpec | None) -> dict[str, int]:
    """Returns all but the address of each `Tensor`."""
    found: dict[str, int] = {}
    for name, x in layouts.items():
        batch, head, row, step = (0, 0, 0, 0) if x is None else (*x.steps[:2], *x.strides[2:])
        found |= within(name, batch_step=batch, head_step=head, row_step=row, step=step)
    return found


def pack(layout: Layout, spec: Spec, fixed: Values, inputs: Inputs, tensors: dict[str, Any]) -> bytes:
    """Returns a `Job`, and the `Captures` that follow it."""
    values = {
        **fixed,
        **{name: address_of(x) for name, x in tensors.items()},
        "query.data": inputs.query.data_ptr(),
        "key.data": inputs.key.data_ptr(),
        "value.data": inputs.value.data_ptr(),
        "planes.words": 0 if inputs.tiles is None else inputs.tiles.planes.data_ptr(),
        "entries.lists": address_of(inputs.mask) if spec.entries else 0,
        "problem.seeds": address_of(inputs.seeds),
        "problem.scale": inputs.scale,
        "problem.keep_below": dropout.keep_below(inputs.dropout_p),
        "problem.gain": dropout.gain(inputs.dropout_p),
    }
    return layout.pack(values) + pack_captures(*spec.mods(inputs)[1:])
