"""Compiles the kernels for index masks, weights, tangents and `softmax=False`, for chips that need not be here."""

import pytest
import torch
from test_triton_compiles import assert_launched, gpu  # noqa: F401

import pliant

OPTIONS = {"enable_gqa": True, "kernel_options": {"BACKEND": "TRITON"}}


def call(heads, width, block_size):
    q, k = (torch.zeros(1, n, 512, width, dtype=torch.bfloat16, requires_grad=True) for n in (heads, 1))
    indices = torch.zeros(1, 1, 512, 4, dtype=torch.int32)
    return q, k, pliant.create_index_mask(indices, 512, BLOCK_SIZE=block_size, mask_mod=pliant.masks.causal)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"], indirect=True)
def test_chosen_blocks(gpu):
    q, k, mask = call(16, 128, 64)
    pliant.flex_attention(q, k, k, None, mask, **OPTIONS).backward(q)
    pliant.attention_weights(q, k, None, mask, per="index", lse=torch.zeros(q.shape[:3]), **OPTIONS)
    assert_launched(gpu, "attend_to_entries", "query_gradients", "key_gradients", "weigh_rows")
    assert all(("wgmma" in kernel.asm["ptx"]) == (gpu.chip.target.arch == 90) for kernel in gpu.launched)


@pytest.mark.parametrize("gpu", ["sm_90"], indirect=True)
def test_chosen_latent_keys(gpu):
    q, k, mask = call(64, 576, 1)
    pliant.flex_attention(q, k, k[..., :512], None, mask, **OPTIONS).backward(q[..., :512])
    assert_launched(gpu, "attend_to_entries", "query_gradients")


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_tangents_without_a_softmax_and_weights_by_key(gpu):
    x = torch.zeros(1, 1, 256, 64, dtype=torch.bfloat16)
    torch.func.jvp(lambda x: pliant.flex_attention(x, x, x, softmax=False, **OPTIONS), (x,), (x,))
    pliant.attention_weights(x, x, per="key", lse=torch.zeros(x.shape[:3]), **OPTIONS)
    assert_launched(gpu, "attend", "push_tangents", "weigh_keys")
