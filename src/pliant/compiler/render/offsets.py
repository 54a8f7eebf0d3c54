"""Builds the element offset of a load as a graph, which every renderer can emit."""

import torch

from ..ir.graph import PROVEN, Node, cast, const
from ..ir.program import Layout
from ..passes.simplify import simplified


def element_offset(load: Node, layout: Layout) -> Node:
    """Returns a load's offset in its capture, in elements."""
    dtype = torch.int64 if layout.wide else torch.int32
    offset = const(0, dtype)
    for dimension, index in enumerate(load.args):
        step = simplified(cast(index, dtype))
        if not (layout.unit_stride and dimension == layout.rank - 1):
            stride = cast(Node("stride", torch.int64, value=(load.value[0], dimension)), dtype)
            step = Node("mul", dtype, (step, stride), PROVEN)
        offset = Node("add", dtype, (offset, step), PROVEN) if dimension else step
    return offset


def dense_offset(load: Node, layout: Layout) -> Node:
    """Returns a load's offset in a contiguous tensor of the capture's shape, such as its gradient."""
    dtype = torch.int64 if layout.wide else torch.int32
    offset = const(0, dtype)
    for dimension, index in enumerate(load.args):
        size = cast(Node("size", torch.int64, value=(load.value[0], dimension)), dtype)
        rows = Node("mul", dtype, (offset, size), PROVEN)
        offset = simplified(Node("add", dtype, (rows, simplified(cast(index, dtype))), PROVEN))
    return offset
