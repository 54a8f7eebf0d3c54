"""The plan of a forward pass."""

from collections.abc import Callable
from typing import Any

import torch

from ...runtime import cuda
from ...runtime.structs import within
from ..spec import Inputs, Outputs, Spec, address_of
from ..tensor_spec import TensorSpec
from . import decoding
from .launch import STORED_ROWS, Launch
from .schedule import query_schedule
from .search import Loaded
from .tensor_maps import rows_members

UNSCALED = within("scales", queries=0, keys=0, heads=0, kv_heads=0, query_tiles=0, key_tiles=0)
_UNMAPPED = "key.data", "value.data", "out.data", "pages.table", "pages.lengths"


def forward_launch(
    spec: Spec, loaded: Loaded, own: dict[str, Any] = UNSCALED, out: TensorSpec | None = None, **boxes: Any
) -> Launch:
    fixed = own | within("args", heads=spec.query.shape[1], zero=0) | _unmapped_members(spec)
    boxes = {"out": (out or spec.out, STORED_ROWS), **boxes}
    return Launch(spec, loaded, query_schedule(spec, loaded.config), boxes, fixed)


def _has_unmapped_rows(spec: Spec) -> bool:
    """Whether threads address any tensor themselves, without the TMA."""
    return spec.table_width > 0 or decoding.is_latent(spec)


def _unmapped_members(spec: Spec) -> dict[str, Any]:
    fixed = rows_members("key", spec.key) | rows_members("value", spec.value) | rows_members("out", spec.out)
    fixed |= within("pages", table_width=spec.table_width, count=spec.key.shape[0])
    return fixed if _has_unmapped_rows(spec) else fixed | dict.fromkeys(_UNMAPPED, 0)


class Forward:
    def __init__(self, spec: Spec, launch: Callable[[cuda.Stream, Inputs, dict[str, Any]], None]) -> None:
        self.device, self.out, self.rows = spec.device, spec.out, spec.query.shape[:3]
        self.keeps_lse, self.wants_max = spec.keeps_lse, spec.settings.wants_max
        self.dtype, self.launch, self.has_unmapped_rows = spec.dtype, launch, _has_unmapped_rows(spec)

    def __call__(self, inputs: Inputs) -> Outputs:
        query = inputs.query
        out = query.new_empty_strided(self.out.shape, self.out.strides, dtype=self.dtype)
        lse = query.new_empty(self.rows, dtype=torch.float32) if self.keeps_lse else None
        max_scores = query.new_empty(self.rows, dtype=torch.float32) if self.wants_max else None
        values = {
            "out.address": out.data_ptr(),
            "args.lse": 0 if lse is None else lse.data_ptr(),
            "args.max_scores": 0 if max_scores is None else max_scores.data_ptr(),
            "args.sinks": 0 if inputs.sinks is None else inputs.sinks.data_ptr(),
            "args.scale": inputs.scale,
        }
        if self.has_unmapped_rows:
            tensors = inputs.key, inputs.value, out, *(inputs.table or (None, None))
            values.update(zip(_UNMAPPED, map(address_of, tensors), strict=True))
        with cuda.Stream(self.device) as stream:
            self.launch(stream, inputs, values)
        return Outputs(out, lse, max_scores)
