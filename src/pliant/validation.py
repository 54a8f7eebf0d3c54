"""Checks a call's arguments, so that back ends need not."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Size, Tensor

from .backends.plans import BACKEND_NAMES
from .backends.spec import result_type, score_type
from .backends.stored_keys import FLOAT8
from .compiler.limits import check_extents
from .errors import LengthMismatchError
from .sparsity.lists import Blocks, blocks_of, check_is_mask, is_indexed
from .torch_ops.dispatch import check_local, is_dtensor

_WHOLE_MATRIX = 2**30  # the block size by which PyTorch marks a mask that fits any lengths


def check_types(query: Any, key: Any, value: Any, score_mod: Any) -> None:
    if not (type(query) is type(key) is type(value) is Tensor):
        for x in query, key, value:
            if not isinstance(x, Tensor):
                raise TypeError(f"query, key and value must be tensors, got {type(x).__name__}")
        if not (is_dtensor(query) and is_dtensor(key) and is_dtensor(value)):
            check_local((query, key, value))
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("nested tensors are not supported: pack them into one row, with a document mask")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {type(score_mod).__name__}. Pass a mask as `block_mask=`.")


def check_shapes(q: Size, k: Size, v: Size, enable_gqa: bool, mask: Any = None) -> None:
    if is_compiling := torch.compiler.is_compiling():
        from .torch_ops.unbacked import assume_sizes_agree

        assume_sizes_agree(q, k, v, mask)
    if not len(q) == len(k) == len(v) == 4:
        cause = "query, key and value must have 4 dimensions, [batch, heads, length, head size]"
    elif k[0] != v[0] or k[1] != v[1] or k[2] != v[2]:
        cause = "key and value must have the same batch size, number of heads and length"
    elif q[3] != k[3]:
        cause = "query and key must have the same embedding dimension"
    elif (k[0] != q[0]) & (k[0] != 1):  # `and` would branch on an unbacked size
        cause = "key and value must have the query's batch size, or 1"
    elif q[1] != k[1] and not enable_gqa:
        cause = "query and key must have the same number of heads, unless enable_gqa=True"
    elif q[1] != k[1] and (not k[1] or q[1] % k[1]):
        cause = "the number of query heads must be a multiple of the number of key heads"
    else:
        if not is_compiling:  # where a limit would become a guard on a symbolic size
            check_extents((q[0], q[1], q[2], k[2]))
        return
    raise ValueError(f"{cause}; got query {tuple(q)}, key {tuple(k)} and value {tuple(v)}")


def in_one_dtype(query: Tensor, key: Tensor, value: Tensor, quantize: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Applies autocast, and widens keys and values of lower precision than the query, unless both are one float8.

    A float8 query is widened too, unless the call may multiply in 8 bits.
    """
    device = query.device
    if key.device != device or value.device != device:
        raise ValueError(f"query, key and value must be on one device, got {device}, {key.device} and {value.device}")
    kind = "cuda" if query.is_cuda else "cpu" if query.is_cpu else device.type  # which builds a new string each time
    if kind != "meta" and torch.is_autocast_enabled(kind):
        target = torch.get_autocast_dtype(kind)
        query = _autocast(query, target)
        key, value = (key, value) if _are_float8(key, value) else (_autocast(key, target), _autocast(value, target))
    dtype = query.dtype
    if key.dtype == value.dtype == dtype and dtype.is_floating_point and dtype.itemsize > 1:
        return query, key, value
    if quantize and key.dtype == dtype and _are_float8(key, value):
        return query, key, value
    return _widened(query, key, value)


def _widened(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = query.dtype
    if not all(
        x.is_floating_point() and (x.dtype == dtype or x.dtype.itemsize < dtype.itemsize) for x in (query, key, value)
    ):
        raise ValueError(
            "query, key and value must have one floating-point dtype, or key and value a narrower one; got "
            f"{dtype}, {key.dtype} and {value.dtype}"
        )
    dtype = result_type(dtype)
    if _are_float8(key, value):
        return query.to(dtype), key, value
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _are_float8(key: Tensor, value: Tensor) -> bool:
    return key.dtype == value.dtype and key.dtype in FLOAT8


def _autocast(x: Tensor, target: torch.dtype) -> Tensor:
    return x if x.dtype in (target, torch.float64) or not x.is_floating_point() else x.to(target)


def checked_options(given: Mapping[str, Any]) -> tuple[str, bool | None]:
    """Returns the back end's name, and whether to tune if the options say. The other options have no effect."""
    backend, autotune = given.get("BACKEND", "AUTO"), given.get("AUTOTUNE")
    if backend not in BACKEND_NAMES:
        raise ValueError(f"Invalid BACKEND value {backend!r}: choose one of {BACKEND_NAMES}")
    return backend, bool(autotune) if isinstance(autotune, int) else None


def checked_aux(return_aux: Any, return_lse: bool) -> tuple[bool, bool]:
    if return_lse:
        raise ValueError("Cannot specify both return_lse and return_aux: use return_aux=AuxRequest(lse=True) alone")
    return bool(return_aux.lse), bool(return_aux.max_scores)


def checked_scale(scale: Any) -> float:
    if isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled():
        warnings.warn("`scale` gets no gradient: to train it, multiply by it in `score_mod`", stacklevel=4)
    return float(scale.detach() if isinstance(scale, Tensor) else scale)


def checked_rate(dropout_p: Any) -> float:
    if not isinstance(dropout_p, (float, torch.SymFloat, Real)):
        raise TypeError(f"dropout_p must be a number, got {type(dropout_p).__name__}")
    if not 0 <= float(dropout_p) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    return float(dropout_p)


def checked_sinks(sinks: Any, query: Tensor) -> Tensor:
    """Returns them in the type of the scores."""
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        found = sinks.dtype if isinstance(sinks, Tensor) else type(sinks).__name__
        raise TypeError(f"sinks must be a floating-point tensor, got {found}")
    if is_dtensor(sinks) and not is_dtensor(query):
        check_local((sinks,))
    if sinks.shape != (query.shape[1],):
        raise ValueError(f"sinks must have one logit a query head, shape ({query.shape[1]},); got {tuple(sinks.shape)}")
    if sinks.device != query.device:
        raise ValueError(f"sinks must be on the query's device, {query.device}, and is on {sinks.device}")
    return sinks.to(score_type(query.dtype))


def check_needs_no_softmax(wants_lse: bool, wants_max: bool, sinks: Tensor | None) -> None:
    if wants_lse or wants_max:
        raise ValueError("softmax=False has no lse and no max_scores: they are statistics of the softmax")
    if sinks is not None:
        raise ValueError("softmax=False takes no sinks: a sink acts only through the softmax's denominator")


def check_kind_of_weights(per: Any, is_indexed: bool) -> None:
    if per not in ("pair", "key", "index"):
        raise ValueError(f'per must be "pair", "key" or "index", got {per!r}')
    if per == "index" and not is_indexed:
        raise ValueError('per="index" needs a block_mask from create_index_mask')


def checked_lse(lse: Any, query: Tensor) -> Tensor:
    """Returns it in the type of the scores."""
    if not isinstance(lse, Tensor) or not lse.is_floating_point():
        raise TypeError(f"lse must be a floating-point tensor, got {getattr(lse, 'dtype', type(lse).__name__)}")
    if lse.shape != query.shape[:3] or lse.device != query.device:
        raise ValueError(
            f"lse must be {tuple(query.shape[:3])} on {query.device}, as flex_attention returns it; got "
            f"{tuple(lse.shape)} on {lse.device}"
        )
    return lse.to(score_type(query.dtype))


def checked_mask(mask: Any, q: Size, k: Size, device: torch.device) -> Blocks:
    check_is_mask(mask)
    shape = batch, heads, q_len, kv_len = (1, 1, *mask.shape)[-4:]
    if is_indexed(mask):
        _check_indices_fit(shape, q, k)
    elif (q_len != q[2] or kv_len != k[2]) and (q_len, kv_len, *mask.BLOCK_SIZE) != (
        1,
        1,
        _WHOLE_MATRIX,
        _WHOLE_MATRIX,
    ):
        raise LengthMismatchError(
            f"block_mask was created for other lengths: {_shapes(shape, q, k)}. Create a mask for these lengths, or "
            "crop a larger one with `._adjust(q_len, kv_len)`."
        )
    elif (batch != 1) & (batch != q[0]) or (heads != 1) & (heads != q[1]):
        raise ValueError(f"block_mask must have the query's batch size and heads, or 1: {_shapes(shape, q, k)}")
    blocks = blocks_of(mask, (q[2], k[2]))
    if blocks.tensors[0].device != device:
        raise RuntimeError(f"block_mask must be on the query's device, {device}, and is on {blocks.tensors[0].device}")
    return blocks


def _check_indices_fit(mask: tuple[int, ...], q: Size, k: Size) -> None:
    batch, heads, q_len, kv_len = mask
    if q_len != q[2] or kv_len != k[2]:
        raise LengthMismatchError(f"the index mask was created for other lengths: {_shapes(mask, q, k)}")
    if (batch != 1) & (batch != q[0]) or (heads != 1) & (heads != q[1]) & (heads != k[1]):
        raise ValueError(
            "an index mask's indices must have the query's batch size or 1, and the query's heads, the key's or 1: "
            + _shapes(mask, q, k)
        )


def _shapes(mask: tuple[int, ...], q: Size, k: Size) -> str:
    return f"it has shape {mask}, but query {tuple(q)} and key {tuple(k)} need {(*q[:3], k[2])}"
