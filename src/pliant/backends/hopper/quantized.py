"""Launches the forward kernel in 8 bits: the host's side of eight_bits.cuh and quantize.cuh."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import cuda
from ...runtime.structs import within
from ...sparsity.tile_counts import USUAL_TILE
from ...sparsity.tile_map import ceil_div
from .. import retiling
from ..spec import Choose, Inputs, Spec
from ..tensor_spec import ALIGNMENT, TensorSpec, contiguous
from .config import MAX_WIDTH, QUANTIZED_VALUES
from .fine_masks import tile_of
from .forward import UNSCALED, forward_launch
from .search import Loaded, forward_search, quantized_search
from .tensor_maps import order_members, rows_members

_THREADS = 256
_BALANCE_FLOATS = 2 * 256
_TILE = USUAL_TILE[0]
_LEAST_WIDTH = 64
_NAMES = "query", "key", "value"
_LEAST_QUERIES, _LEAST_KEYS = 1024, 2048  # below which even a forced back end stays in 16 bits
_SCORES_PER_ROW = 2000  # on which 8 bits save the time of copying one query, key or value. Measured on an H200


def why_not(spec: Spec) -> str | None:
    """Returns why a retiled spec stays in 16 bits, as a clause."""
    reason = why_never(spec)
    return reason or (None if tile_of(spec) in (None, USUAL_TILE) else "the mask gains more by small tiles")


def why_never(spec: Spec) -> str | None:
    """Returns why it would do so under any mask."""
    qk_width, v_width = spec.query.shape[3], spec.value.shape[3]
    if not spec.settings.quantize or spec.upstream is not None:
        return "only a forward pass is quantized, and only on request"
    if spec.has_dropout or not spec.settings.softmax:
        return f"there is no 8-bit kernel for {'dropout' if spec.has_dropout else 'softmax=False'}"
    if qk_width > MAX_WIDTH:
        return "there is no 8-bit kernel for latent attention"
    if qk_width < _LEAST_WIDTH:
        return "at this head size the softmax sets the pace, and not the products"
    if v_width > QUANTIZED_VALUES and v_width != 2 * QUANTIZED_VALUES:
        return f"there is no 8-bit kernel for values of size {v_width}"
    if spec.query.shape[2] < _LEAST_QUERIES or spec.key.shape[2] < _LEAST_KEYS:
        return "the call is too short to gain"
    return None if spec.has_float8_query or spec.settings.backend == "FLASH" else _why_copies_lose(spec)


def _why_copies_lose(spec: Spec) -> str | None:
    """A mask that has not been counted is taken to show half of the scores."""
    if not _LEAST_WIDTH < spec.value.shape[3] <= QUANTIZED_VALUES:
        return "16 bits are faster at this head size"
    q_len, kv_len = spec.extents[2:]
    counted = [x.live for x in spec.tile_counts if x.tile == USUAL_TILE]
    scores = q_len * kv_len * min(counted, default=0.5 if spec.mask_slices else 1)
    is_repaid = scores > _SCORES_PER_ROW * (q_len + 2 * kv_len / spec.group)
    return None if is_repaid else "the rows are too short to repay the 8-bit copies"


def launch(spec: Spec, choose: Choose) -> "Float8Launch | QuantizingLaunch":
    if not spec.has_float8_query:
        return QuantizingLaunch(spec, choose)
    return Float8Launch(spec, choose(quantized_search(spec, is_int8=False)), [spec.query, spec.key, spec.value])


class Float8Launch:
    """Reads 8-bit tensors where they lie. To the TMA, two of their elements are one of 16 bits.

    A kernel has registers for the sums of `QUANTIZED_VALUES` columns, so wider values take two launches.
    """

    def __init__(self, spec: Spec, loaded: Loaded, layouts: list[TensorSpec], own: dict[str, Any] = UNSCALED) -> None:
        self.parts = ceil_div(spec.value.shape[3], QUANTIZED_VALUES)
        query, key, value = map(_in_pairs, layouts)
        boxes = {"query": (query, _TILE), "key": (key, _TILE), "value": (_part(value, self.parts), _TILE)}
        self.launch = forward_launch(spec, loaded, own, _part(spec.out, self.parts), **boxes)

    def __call__(self, stream: cuda.Stream, inputs: Inputs, values: dict[str, Any]) -> None:
        for first in range(0, self.parts * QUANTIZED_VALUES, QUANTIZED_VALUES):
            part = inputs._replace(value=inputs.value[..., first:]) if first else inputs
            self.launch(stream, part, values | {"out.address": values["out.address"] + 2 * first})


class QuantizingLaunch:
    """Makes 8-bit copies first. The heads that those cannot hold are left to the 16-bit kernel."""

    def __init__(self, spec: Spec, choose: Choose) -> None:
        loaded, (batch, heads, q_len, kv_len) = choose(quantized_search(spec)), spec.extents
        (kv_batch, kv_heads, *_), query_tiles, key_tiles = (
            spec.key.shape,
            ceil_div(q_len, _TILE),
            ceil_div(kv_len, _TILE),
        )
        sizes = within("scales", heads=heads, kv_heads=kv_heads, query_tiles=query_tiles, key_tiles=key_tiles)
        self.spec, self.copies = spec, [_copy_of(x) for x in (spec.query, spec.key, spec.value)]
        self.narrow = Float8Launch(spec, loaded, self.copies, sizes | {"schedule.takes": 0})
        self.wide = forward_launch(spec, choose(forward_search(spec)), UNSCALED | {"schedule.takes": 1})

        kv_slices = kv_batch * kv_heads
        of_queries, of_keys = batch * heads * query_tiles, kv_slices * key_tiles
        self.floats = _BALANCE_FLOATS * kv_slices, 2 * _TILE * of_queries, 4 * of_keys, batch * heads
        fixed, blocks = self._fixed() | sizes, {"balance": kv_slices, "quantize": of_queries + 2 * of_keys}
        self.kernels = [loaded.module.kernel(name, _THREADS).bound(count, fixed) for name, count in blocks.items()]

    def _fixed(self) -> dict[str, Any]:
        spec = self.spec
        fixed = within("z", batch=spec.query.shape[0], kv_batch=spec.key.shape[0], kv_len=spec.key.shape[2])
        for name, copy in zip(_NAMES, self.copies, strict=True):
            fixed |= rows_members(name, getattr(spec, name)) | rows_members(f"{name}_copy", _in_pairs(copy))
        return fixed | order_members(spec)

    def __call__(self, stream: cuda.Stream, inputs: Inputs, values: dict[str, Any]) -> None:
        query, key, value = copies = [inputs.query.new_empty(_padded(x), dtype=torch.uint8) for x in self.copies]
        workspace = inputs.query.new_empty(sum(self.floats), dtype=torch.float32)
        balances, queries, keys, falls_back = map(Tensor.data_ptr, workspace.split(self.floats))
        scales = within("scales", queries=queries, keys=keys)
        found = within("z", balances=balances, falls_back=falls_back) | scales
        for name, given, copy in zip(_NAMES, inputs[:3], copies, strict=True):
            found |= {f"{name}.data": given.data_ptr(), f"{name}_copy.data": copy.data_ptr()}
        if self.spec.order is not None:
            found["order.tokens"] = retiling.tokens_of(inputs).data_ptr()
        for kernel in self.kernels:
            kernel(stream, found)
        values |= scales | {"schedule.falls_back": falls_back}
        self.narrow(stream, inputs._replace(query=query, key=key, value=value), values)
        self.wide(stream, inputs, values)


def _padded(x: TensorSpec) -> tuple[int, ...]:
    return *x.shape[:3], x.shape[3] + -x.shape[3] % ALIGNMENT


def _copy_of(x: TensorSpec) -> TensorSpec:
    return contiguous(*_padded(x))._replace(shape=x.shape)


def _in_pairs(x: TensorSpec) -> TensorSpec:
    return TensorSpec((*x.shape[:3], x.shape[3] // 2), (*[step // 2 for step in x.steps[:3]], 1))


def _part(x: TensorSpec, parts: int) -> TensorSpec:
    return x._replace(shape=(*x.shape[:3], x.shape[3] // parts))
