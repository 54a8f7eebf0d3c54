"""`create_block_mask`, `create_index_mask` and `create_mask`."""

import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor

from .compiler.ir.program import Extents
from .errors import ModError
from .sparsity.block_mask import BlockMask
from .sparsity.combinators import MaskMod, ScoreMod, noop_mask
from .sparsity.index_mask import IndexMask
from .sparsity.tile_map import Pair, as_pair, ceil_div
from .torch_ops import masks
from .torch_ops.dispatch import check_local

Device = torch.device | str | int | None


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device = None,
    BLOCK_SIZE: int | Pair = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Finds exactly which blocks of the score matrix `mask_mod(b, h, q_idx, kv_idx)` hides, shows, or shows in part.

    Args:
        B, H: the batch size and the number of query heads, or None if `mask_mod` does not depend on it.
        device: by default the accelerator, if there is one.
        BLOCK_SIZE: any positive size, or a pair for queries and keys.
        separate_full_blocks: if false, every block that is not hidden counts as partial.
        _compile, compute_dq_write_order, dq_kv_order: accepted for FlexAttention's sake, and without effect.
    """
    _check_is_mask_mod(mask_mod, "create_block_mask")
    extents, block_size = _extents(B, H, Q_LEN, KV_LEN), as_pair(BLOCK_SIZE)
    planes = _builder().build(mask_mod, _empty_on(device), extents, block_size, separate_full_blocks)
    unbuilt = ("B" if B is None else "") + ("H" if H is None else "")
    return BlockMask._from_planes(planes, extents[2:], block_size, mask_mod, unbuilt, separate_full_blocks)


def create_index_mask(
    indices: Tensor, KV_LEN: int, *, BLOCK_SIZE: int = 1, mask_mod: MaskMod | None = None
) -> BlockMask:
    """Returns a mask under which each query sees the keys that it lists. A call costs what the lists hold.

    Args:
        indices: integers `[B or 1, heads, Lq, count]`, where `heads` is 1, `Hkv` or `Hq`. Entry `n` shows the keys from
            `n * BLOCK_SIZE` up to the next multiple. They come in any order. A negative entry shows nothing, a repeated
            one counts once, and one past the keys is an index out of range.
        mask_mod: hides some of the listed keys, such as the future.
    """
    check_indices(indices, ("B or 1", "heads", "Lq", "count"))
    _check_is_mask_mod(mask_mod, "create_index_mask")
    if isinstance(BLOCK_SIZE, (tuple, list)):
        raise TypeError(f"an index mask's BLOCK_SIZE is one number, which counts keys; got {BLOCK_SIZE}")
    kv_len, size = _extents(1, 1, 0, KV_LEN)[3], as_pair(BLOCK_SIZE)[1]
    return IndexMask(masks.as_entries(indices, ceil_div(kv_len, size)), kv_len, size, mask_mod or noop_mask)


def create_mask(
    mod_fn: ScoreMod | MaskMod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Device = None
) -> Tensor:
    """Returns the dense bool `[B, H, Q_LEN, KV_LEN]` of a mask mod, or of where a score mod does not give `-inf`."""
    extents = _extents(B, H, Q_LEN, KV_LEN)
    return _builder().build_dense(mod_fn, _empty_on(device), extents, len(_required_names(mod_fn)) == 5)


def _check_is_mask_mod(mask_mod: MaskMod | None, caller: str) -> None:
    if not torch.compiler.is_dynamo_compiling() and len(_required_names(mask_mod)) == 5:
        raise ModError(f"{caller} needs a mask_mod(b, h, q_idx, kv_idx), and got a function of five arguments")


def check_indices(indices: Any, axes: tuple[str, ...]) -> None:
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices must be a tensor, got {type(indices).__name__}")
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must have an integer dtype, got {indices.dtype}")
    if indices.dim() != len(axes):
        raise ValueError(f"indices must have the shape [{', '.join(axes)}], got {tuple(indices.shape)}")
    check_local([indices])


def _builder() -> Any:
    if torch.compiler.is_dynamo_compiling():
        from .torch_ops import dynamo

        return dynamo
    return masks


def _extents(batch: int | None, heads: int | None, q_len: int, kv_len: int) -> Extents:
    given = [1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len]
    sizes: list[Any] = [size if isinstance(size, (int, torch.SymInt)) else operator.index(size) for size in given]
    if any(size < 0 for size in sizes):
        raise ValueError(f"B, H, Q_LEN and KV_LEN must not be negative, got {sizes}")
    return sizes[0], sizes[1], sizes[2], sizes[3]


def _empty_on(device: Device) -> Tensor:
    """Returns an empty tensor on a device. That gives the device an index, and lets an exported program be moved."""
    if device is None:
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    return torch.empty(0, dtype=torch.int32, device=device)


def _required_names(mod: Any) -> list[str]:
    """Returns the names of a mod's positional arguments without a default.

    `inspect.signature` is more than Dynamo can follow.
    """
    if isinstance(mod, functools.partial):
        return [name for name in _required_names(mod.func)[len(mod.args) :] if name not in mod.keywords]
    if isinstance(mod, types.MethodType):
        return _required_names(mod.__func__)[1:]
    if isinstance(mod, types.FunctionType):
        if hasattr(mod, "__wrapped__"):
            return _required_names(mod.__wrapped__)
        return list(mod.__code__.co_varnames[: mod.__code__.co_argcount - len(mod.__defaults__ or ())])
    method = type(mod).forward if isinstance(mod, torch.nn.Module) else type(mod).__call__
    return _required_names(method)[1:] if isinstance(method, types.FunctionType) else []
