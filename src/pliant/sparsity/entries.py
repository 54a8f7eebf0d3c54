"""The entries of an index mask: for each query, a list of the keys or blocks of keys that it sees.

They are int32 `[B or 1, heads, Lq, count]`, and query head `h` reads list `h // (Hq // heads)`. Entry `n` shows the
keys from `n * BLOCK_SIZE` up to the next multiple, as far as `KV_LEN`. The mask mod is asked at each of those. Entries
keep the caller's order, and no two in a row show the same keys:

    -1                    shows nothing, and may lie anywhere in its row
    0 to blocks - 1       shows a block, where blocks = ceil(KV_LEN / BLOCK_SIZE)
    blocks                lay past the keys, and makes its row NaN

Tensors can be edited and files forged, so a kernel takes any negative entry as -1, and any larger one as `blocks`.
"""

import functools
from pathlib import Path

import torch
from torch import Tensor

from ..errors import LengthMismatchError, ToolchainError, warn_once
from ..runtime import host, threads
from ..runtime.cuda import is_nvidia
from ..runtime.files import read_files
from ..runtime.structs import Declarations, Layout
from . import cuda_kernels
from .tile_map import ceil_div

_ENTRIES_PER_TASK = 2**14
_SPARE_BITS = 3  # a hash table is at most an eighth full, so that few probes collide


def entries_from(indices: Tensor, blocks: int) -> Tensor:
    """Clamps the caller's indices, and blanks each but the first of equal ones."""
    wide = indices if indices.dtype == torch.int32 else indices.long()
    if indices.dtype == torch.uint64:
        wide = wide.masked_fill(wide < 0, blocks)
    entries = wide.clamp(-1, blocks).int().contiguous()
    if not entries.numel():
        return entries
    if entries.is_cpu and host.has_compiler():
        return _blanked_by_hashing(entries)
    if is_nvidia(entries.device) and entries.shape[-1] <= cuda_kernels.LONGEST_RUN:
        try:
            return cuda_kernels.blank_repeats(entries)
        except ToolchainError as error:
            warn_once(f"index masks are built by slow PyTorch operations, because {error}")
    return _blanked_by_sorting(entries)


def _blanked_by_hashing(entries: Tensor) -> Tensor:
    """Works in place. PyTorch's sort on a CPU would take half as long as the attention."""
    (worker, layout), lists, count = _blanker(), entries.shape[:-1].numel(), entries.shape[-1]
    run, bits = ceil_div(_ENTRIES_PER_TASK, count), (count - 1).bit_length() + _SPARE_BITS
    job = {"entries": entries.data_ptr(), "lists": lists, "count": count, "lists_per_task": run, "bits": bits}
    threads.run(worker, ceil_div(lists, run), layout.pack(job), torch.get_num_threads())
    return entries


@functools.cache
def _blanker() -> tuple[int, Layout]:
    files = read_files(threads.QUEUE_HEADER, Path(__file__).with_name("blank_repeats.cpp"))
    (worker,) = host.load(host.Source("blank_repeats.cpp", files), "blank_repeats")
    return worker, Declarations(files).members_of("Job", skipped=1)


def _blanked_by_sorting(entries: Tensor) -> Tensor:
    ordered, places = entries.sort(stable=True)
    once = ordered.masked_fill(ordered.diff(prepend=ordered[..., :1] - 1) == 0, -1)
    return once.scatter(-1, places, once)


def check_fits(entries: Tensor, query: Tensor, key: Tensor) -> None:
    """Kernels trust the entries' shape, and they may come from a file."""
    (batch, heads, q_len, _), shape = query.shape, tuple(entries.shape)
    fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] in (1, key.shape[1], heads) and shape[2] == q_len
    if not fits or entries.dtype != torch.int32 or entries.device != query.device:
        raise LengthMismatchError(
            f"an index mask's entries, {entries.dtype} of shape {shape} on {entries.device}, do not fit query "
            f"{tuple(query.shape)} and key {tuple(key.shape)} on {query.device}"
        )


def check_range(entries: Tensor, kv_len: int, block_size: int) -> None:
    """Reads the entries, so on a GPU it would synchronise."""
    blocks = ceil_div(kv_len, block_size)
    if entries.numel() and entries.max() >= blocks:
        b, h, q, place = (entries >= blocks).nonzero()[0].tolist()
        raise IndexError(
            f"indices[{b}, {h}, {q}, {place}] lies past the {kv_len} keys, which make {blocks} blocks of {block_size}"
        )
