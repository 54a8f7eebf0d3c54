"""pliant and its peers. Each makes `attend(query, key, value)` for a workload, or None if it has no such path."""

import functools

import ampere
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as pytorch
from workloads import Mods, Workload

import pliant

STAND_IN = ampere.install_if_asked()  # on import, so that it reaches the processes that a benchmark spawns
FLEX_TILE_SIDES = "BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"


def _bind(module, attention, workload: Workload, mods: Mods, backend: str):
    _, kv_heads, kv_len, _ = workload.key_shape
    mask, kernel_options = mods.block_mask(workload.q_len, kv_len, "cuda"), {"BACKEND": backend}
    if mask is not None and module is pytorch:  # its own builder holds the whole matrix, or compiles for 14 s
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        mask = pytorch.BlockMask.from_kv_blocks(*lists, mask.BLOCK_SIZE, mods.mask_mod, mask.seq_lengths)
        if mods.block_size < 128:  # it refuses tiles that are larger than a block
            kernel_options |= dict.fromkeys(FLEX_TILE_SIDES, mods.block_size)
    options = {"enable_gqa": kv_heads != workload.heads, "kernel_options": kernel_options}
    return functools.partial(attention, score_mod=mods.score_mod, block_mask=mask, **options)


def ours(workload: Workload, mods: Mods, backend: str = "AUTO"):
    return _bind(pliant, pliant.flex_attention, workload, mods, backend)


def flex(workload: Workload, mods: Mods, backend: str = "AUTO", mode: str | None = None):
    return _bind(pytorch, torch.compile(pytorch.flex_attention, dynamic=False, mode=mode), workload, mods, backend)


def flex_flash(workload: Workload, mods: Mods):
    """FlashAttention-4 under mods, where it has no path of its own."""
    return flex(workload, mods, "FLASH") if workload.built_in is None else None


def _plain_sdpa(workload: Workload, backend: SDPBackend, dropout_p: float = 0.0):
    if workload.built_in is None or set(workload.built_in) - {"causal"}:
        return None

    def attend(query, key, value):
        with sdpa_kernel(backend):
            options = {"is_causal": bool(workload.built_in), "enable_gqa": key.shape[1] != query.shape[1]}
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p, **options)

    return attend


def cudnn(workload: Workload, mods: Mods, dropout_p: float = 0.0):
    return None if workload.dtype == torch.float32 else _plain_sdpa(workload, SDPBackend.CUDNN_ATTENTION, dropout_p)


def sdpa_flash(workload: Workload, mods: Mods):
    """FlashAttention-2, which was written for Ampere."""
    if workload.dtype == torch.float32 or workload.value_shape != workload.key_shape:
        return None
    return _plain_sdpa(workload, SDPBackend.FLASH_ATTENTION)


def sdpa(workload: Workload, mods: Mods):
    """With a mask or a bias as a tensor, on whichever kernel PyTorch picks. In float32, on its one fused kernel."""
    if mods.attn_mask is None:
        return _plain_sdpa(workload, SDPBackend.EFFICIENT_ATTENTION) if workload.dtype == torch.float32 else None
    if STAND_IN:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would use Hopper's instructions
    return lambda *inputs: torch.nn.functional.scaled_dot_product_attention(*inputs, attn_mask=mods.attn_mask())


def flash_attention_4(workload: Workload, mods: Mods):
    if workload.built_in is None or workload.dtype == torch.float32:
        return None
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options = dict(workload.built_in)
    lengths = options.pop("lengths", None)
    if lengths is None:
        return lambda *inputs: flash_attn_func(*(x.transpose(1, 2) for x in inputs), **options)[0].transpose(1, 2)
    starts = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    options |= {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "max_seqlen_q": max(lengths),
        "max_seqlen_k": max(lengths),
    }

    def attend(*inputs):
        out = flash_attn_varlen_func(*(x.squeeze(0).transpose(0, 1) for x in inputs), **options)[0]
        return out.transpose(0, 1).unsqueeze(0)

    return attend


OURS = {"pliant": ours, "pliant-triton": functools.partial(ours, backend="TRITON")}
PEERS = {
    "flex": flex,
    "flex-tuned": functools.partial(flex, mode="max-autotune-no-cudagraphs"),
    "SDPA": sdpa,
    "SDPA-flash": sdpa_flash,
}
HOPPER_PEERS = {"flex-FLASH": flex_flash, "FA4": flash_attention_4, "cuDNN": cudnn}
CONTESTANTS = OURS | PEERS | ({} if STAND_IN else HOPPER_PEERS)
