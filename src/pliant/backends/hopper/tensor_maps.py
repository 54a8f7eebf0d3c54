"""The arguments through which a kernel reaches its tensors: the host's side of tensor_map.cuh and order.cuh."""

from typing import Any

from ...runtime import cuda
from ...runtime.structs import within
from ...sparsity.token_order import PATCH, Region
from ..spec import Spec
from ..tensor_spec import TensorSpec

Boxes = dict[str, tuple[Any, ...]]  # by a tensor's name: its layout, and a tile's rows, or its heads and rows

_ITEMSIZE = 2


def order_members(spec: Spec) -> dict[str, Any]:
    """Returns the members of `Order` that a spec fixes."""
    q_len, order = spec.query.shape[2], spec.order
    if order is None:
        return within("order", tokens=0, q_len=q_len, grid_start=0, grid_end=0, columns=1)
    return within("order", q_len=q_len, grid_start=order.grid.start, grid_end=order.end, columns=order.grid.columns)


def rows_members(name: str, x: TensorSpec) -> dict[str, int]:
    """Returns the members of rows.cuh's `Rows`, less the address."""
    batch, head, row, _ = x.steps
    return within(name, batch_stride=batch // 8, head_stride=head // 8, row_stride=row // 8, width=x.shape[3] // 8)


class TensorMaps:
    """Descriptors that lack only their addresses.

    Attributes:
        fixed: the members of each `TensorMap` that a spec fixes. Under an order there are none: see `fill`.
    """

    def __init__(self, spec: Spec, boxes: Boxes) -> None:
        self.fixed: dict[str, bytes] = {}
        self._regions: dict[str, list[tuple[int, bytes]]] = {}
        for name, (x, *box) in boxes.items():
            if spec.order is None:
                self.fixed[f"{name}.rest"] = cuda.tensor_map(spec.device, x.shape, x.strides, tuple(box))
            else:
                regions = [region if region.rows else spec.order.grid for region in spec.order.regions]
                self._regions[name] = [_of_region(spec, x, region, min(box[-1], PATCH)) for region in regions]

    def fill(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns each tensor's three descriptors, given the address of its first token."""
        filled: dict[str, Any] = {}
        for name, regions in self._regions.items():
            start = values[f"{name}.address"]
            whole = b"".join([(start + offset).to_bytes(8, "little") + rest for offset, rest in regions])
            filled |= within(name, address=start + regions[0][0], rest=whole[8:])
        return filled


def _of_region(spec: Spec, x: TensorSpec, region: Region, tokens: int) -> tuple[int, bytes]:
    """Returns the offset of a region in bytes, and its descriptor."""
    (batch, heads, _, width), (*outer, step, _) = x.shape, x.strides
    shape, strides = (batch, heads, region.rows, region.columns, width), (*outer, region.columns * step, step, 1)
    box = tokens // region.patch_width, region.patch_width
    return region.start * step * _ITEMSIZE, cuda.tensor_map(spec.device, shape, strides, box)
