"""Compiles the kernels for index masks, weights, tangents, `softmax=False` and serving, for absent chips."""

import pytest
import torch
from test_triton_compiles import assert_launched, gpu  # noqa: F401

import pliant
from pliant.serving import varlen_attention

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
    q, k, mask = call(128, 576, 1)
    pliant.flex_attention(q, k, k[..., :512], None, mask, **OPTIONS).backward(q[..., :512])
    assert_launched(gpu, "attend_to_entries", "query_gradients", *["multiply_factor"] * 2)
    assert all(x in gpu.launched[-1].asm["ptx"] for x in ("wgmma", "add.v4.f32"))


@pytest.mark.parametrize("gpu", ["sm_86", "gfx942"], indirect=True)
def test_chosen_single_keys(gpu):
    q, k, mask = call(128, 64, 1)
    pliant.flex_attention(q, k, k, None, mask, **OPTIONS).backward(q)
    assert_launched(gpu, "attend_to_entries", "query_gradients", *["multiply_factor"] * 2)


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_tangents_without_a_softmax_and_weights_by_key(gpu):
    x = torch.zeros(1, 1, 256, 64, dtype=torch.bfloat16)
    torch.func.jvp(lambda x: pliant.flex_attention(x, x, x, softmax=False, **OPTIONS), (x,), (x,))
    pliant.attention_weights(x, x, per="key", lse=torch.zeros(x.shape[:3]), **OPTIONS)
    assert_launched(gpu, "attend", "push_tangents", "weigh_keys")


def decode(heads, q_len, width, stored=torch.bfloat16):
    q, k = torch.zeros(1, heads, q_len, width, dtype=torch.bfloat16), torch.zeros(1, 1, 4096, width, dtype=stored)
    pliant.flex_attention(q, k, k[..., :512], **OPTIONS)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"], indirect=True)
def test_float8_is_widened_in_pairs_from_ada_on(gpu):
    decode(4, 1, 128, torch.float8_e4m3fn)
    assert_launched(gpu, "attend_to_split", "merge")
    ptx = gpu.launched[0].asm.get("ptx", "")
    assert ("cvt.rn.f16x2.e4m3x2" in ptx) == (gpu.chip.target.arch in (89, 90, 100))
    assert "bf16.f16" not in ptx and "ld.shared.b8" not in ptx


@pytest.mark.parametrize("gpu", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("heads", "q_len", "width"), [(8, 256, 128), (128, 1, 576)])
def test_chunks_and_latent_heads_split_their_keys_on_two_warpgroups(gpu, heads, q_len, width):
    decode(heads, q_len, width)
    assert_launched(gpu, "attend_to_split", "merge")
    assert gpu.launched[0].metadata.num_warps == 8 and "wgmma" in gpu.launched[0].asm["ptx"]


@pytest.mark.parametrize("gpu", ["sm_86", "sm_90", "sm_100", "gfx942"], indirect=True)
def test_a_page_table(gpu):
    query, pool = torch.zeros(2, 8, 128, dtype=torch.bfloat16), torch.zeros(4, 16, 2, 128, dtype=torch.bfloat16)
    pages = {"block_table": torch.arange(4).view(2, 2), "seqused_k": torch.tensor([20, 32])}
    varlen_attention(query, pool, pool, torch.arange(3), **pages, kernel_options={"BACKEND": "TRITON"})
    assert_launched(gpu, "list_tiles", "attend_to_split", "merge")
