"""Checks a call's arguments, so that back ends need not."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .backends.dispatch import BACKEND_NAMES
from .compiler.bounds import MAX_LENGTH
from .compiler.graph import Axis
from .errors import LengthMismatchError

_WHOLE_MATRIX = 2**30  # the block size by which PyTorch marks a mask that fits any lengths


def check_plain(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if type(tensor) is not Tensor:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"query, key and value must be tensors, got {type(tensor).__name__}")
            if hasattr(tensor, "device_mesh"):
                raise TypeError(
                    "pliant works on local tensors, and got a DTensor. Wrap the call in "
                    "torch.distributed.tensor.experimental.local_map."
                )
        if tensor.is_nested:
            raise NotImplementedError("nested tensors are not supported: pack them into one row, with a document mask")


def check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        cause = "query, key and value must have 4 dimensions, [batch, heads, length, head size]"
    elif k[:3] != v[:3]:
        cause = "key and value must have the same batch size, number of heads and length"
    elif q[3] != k[3]:
        cause = "query and key must have the same embedding dimension"
    elif k[0] != q[0] and k[0] != 1:
        cause = "key and value must have the query's batch size, or 1"
    elif q[1] != k[1] and not enable_gqa:
        cause = "query and key must have the same number of heads, unless enable_gqa=True"
    elif q[1] != k[1] and (not k[1] or q[1] % k[1]):
        cause = "the number of query heads must be a multiple of the number of key heads"
    elif max(*q, k[2]) > MAX_LENGTH:
        cause = f"no dimension may exceed {MAX_LENGTH}"
    else:
        return
    raise ValueError(f"{cause}; got query {tuple(q)}, key {tuple(k)} and value {tuple(v)}")


def in_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Applies autocast, and widens keys and values of lower precision than the query."""
    device = query.device
    if key.device != device or value.device != device:
        raise ValueError(f"query, key and value must be on one device, got {device}, {key.device} and {value.device}")
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        target = torch.get_autocast_dtype(device.type)
        query, key, value = (
            x.to(target) if x.is_floating_point() and x.itemsize < 8 else x for x in (query, key, value)
        )
    dtype = query.dtype
    if key.dtype == value.dtype == dtype and dtype.is_floating_point and dtype.itemsize > 1:
        return query, key, value
    if not all(
        x.is_floating_point() and (x.dtype == dtype or x.itemsize < dtype.itemsize) for x in (query, key, value)
    ):
        raise ValueError(
            "query, key and value must have one floating-point dtype, or key and value a narrower one; got "
            f"{dtype}, {key.dtype} and {value.dtype}"
        )
    dtype = dtype if dtype.itemsize > 1 else torch.bfloat16
    return query.to(dtype), key.to(dtype), value.to(dtype)


def check_score_mod(score_mod: Any) -> None:
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {type(score_mod).__name__}. Pass a mask as `block_mask=`.")


def check_options(options: Mapping[str, Any]) -> None:
    if options.get("BACKEND", "AUTO") not in BACKEND_NAMES:
        raise ValueError(f"Invalid BACKEND value {options['BACKEND']!r}: choose one of {BACKEND_NAMES}")


def check_mask(mask: Any, query: Tensor, key: Tensor) -> None:
    if not hasattr(mask, "seq_lengths"):
        raise TypeError(f"block_mask must be a BlockMask, as create_block_mask returns; got {type(mask).__name__}")
    batch, heads, q_len, _ = query.shape
    call = batch, heads, q_len, key.shape[2]
    shape = (1, 1, *mask.shape)[-4:]
    if shape[2:] != call[2:] and not (shape[2:] == (1, 1) and mask.BLOCK_SIZE == (_WHOLE_MATRIX, _WHOLE_MATRIX)):
        raise LengthMismatchError(
            f"block_mask was created for other lengths: {_shapes(shape, call, query, key)}. Create a mask for these "
            "lengths, or crop a larger one with `._adjust(q_len, kv_len)`."
        )
    if shape[0] not in (1, batch) or shape[1] not in (1, heads):
        raise ValueError(
            f"block_mask must have the query's batch size and number of heads, or 1: {_shapes(shape, call, query, key)}"
        )
    if unbuilt := getattr(mask, "_unbuilt_axes", None):
        for axis, index, argument, size in (Axis.BATCH, "b", "B", batch), (Axis.HEAD, "h", "H", heads):
            if axis in unbuilt and size > 1:
                raise ValueError(
                    f"mask_mod reads `{index}`, but the mask was created with {argument}=None, so its blocks hold for "
                    f"{index}=0 alone. Pass {argument}={size} to create_block_mask."
                )


def _shapes(mask: tuple[int, ...], call: tuple[int, ...], query: Tensor, key: Tensor) -> str:
    return f"it has shape {mask}, but query {tuple(query.shape)} and key {tuple(key.shape)} need {call}"
