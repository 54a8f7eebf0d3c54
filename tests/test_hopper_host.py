"""What the Hopper back end launches, and with what, seen without a GPU."""

import pytest
import torch
from hopper_stand_in import hopper_card
from random_attention import deterministic
from test_hopper_build import sources
from test_serving_packed import fixed_shapes  # noqa: F401

import pliant
from pliant.backends.hopper.source import tile_lists_source
from pliant.errors import BackendError
from pliant.runtime.nvrtc import compile_source
from pliant.runtime.structs import Declarations
from pliant.serving import PagedCache, Step

FLASH = {"BACKEND": "FLASH"}
needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with PyTorch's CUDA builds")


def train(length=1500, mask=None, score_mod=None, **extras):
    inputs = [torch.zeros(2, heads, length, 64, dtype=torch.bfloat16, requires_grad=True) for heads in (8, 2, 2)]
    out = pliant.flex_attention(*inputs, score_mod, mask, enable_gqa=True, kernel_options=FLASH, **extras)
    out.backward(torch.ones_like(out))


def test_a_mask_is_listed_once_for_each_pass():
    mask = pliant.create_block_mask(pliant.masks.causal, None, None, 1500, 1500, "cpu")
    with hopper_card() as card:
        train(mask=mask), train(mask=mask)
    first = ["classify", "rank", "forward", "prepare", "classify", "rank", "backward", "finish"]
    assert card.launched == [*first, "forward", "prepare", "backward", "finish"]


def test_every_feature_fills_every_argument():
    table, sinks = torch.zeros(1500, requires_grad=True), torch.zeros(8, requires_grad=True)
    rules = torch.rand(1500, 1500) < 0.5
    mask = pliant.create_block_mask(lambda b, h, q, k: rules[q, k], None, None, 1500, 1500, "cpu")
    with hopper_card() as card, deterministic():
        train(mask=mask, score_mod=lambda s, b, h, q, k: s + table[k], sinks=sinks, dropout_p=0.1)
    assert {"forward", "evaluate_mask_bits", "backward", "query_gradients"} <= set(card.launched)


@pytest.mark.usefixtures("fixed_shapes")
def test_a_step_follows_a_table_unless_its_mask_may_have_been_edited():
    cache = PagedCache(40, 16, max_length=64, kv_heads=2, head_size=64, dtype=torch.bfloat16, device="cpu")
    query, counts = torch.zeros(40, 16, 16, 64, dtype=torch.bfloat16), dict.fromkeys(range(40), 16)
    for name in counts:
        cache.reserve(name)
    with hopper_card() as card:
        step = Step(cache, rows=40, tokens=16)
        step.plan(counts)
        mask = step.block_mask()
        step.attend(query, mask, kernel_options=FLASH)
        mask.kv_num_blocks.zero_()
        step.attend(query, mask, kernel_options=FLASH)
    headers = [source.files["config.h"] for source in card.loaded if source.name == "forward.cu"]
    assert ["PAGE_SIZE = 16;" in header for header in headers] == [True, False]


def test_explain_leaves_out_a_backward_pass_that_a_forced_back_end_lacks():
    q, k = (torch.zeros(1, heads, 2048, 320, dtype=torch.bfloat16) for heads in (64, 1))
    with hopper_card():
        explained = pliant.explain(q, k, k[..., :256], enable_gqa=True, kernel_options=FLASH, quantize=True)
    assert explained.kernels == {"forward": "hopper: tiles of one query in 64 heads by 64 keys"}
    assert "latent attention" in explained.declined["quantize"]


def test_a_kernel_that_is_short_of_registers_is_never_launched():
    with hopper_card(registers=120) as card, pytest.raises(BackendError, match=r"120 registers .* need 168"):
        train()
    assert not card.launched


@needs_nvrtc
def test_the_host_lays_arguments_out_as_the_compiler_does():
    for source in [*sources("relative_bias", 64, 64, trained=(0,), sums_queries=False), tile_lists_source()]:
        declarations = Declarations(source.files)
        prefix = "Forward" if source.name == "forward.cu" else ""
        structs = [f"{prefix}Maps", f"{prefix}Arguments", "Masking"]
        structs = ["Blocks", "TileLists", "Listing"] if "lists" in source.name else structs
        facts = [f"sizeof({name}) == {declarations.members_of(name).size}" for name in structs]
        facts += [
            f"u64(&(({name}*)0)->{'.'.join(member.path)}) == {member.offset}"
            for name in structs
            for member in declarations.members_of(name).members
        ]
        # A false fact leaves a call of a function that does not exist.
        checks = "".join(f"if (!({fact})) missing();\n" for fact in facts)
        text = f"{source.files[source.name]}\n__device__ void missing();\n__global__ void check() {{\n{checks}}}"
        assert compile_source(source._replace(files=source.files | {source.name: text})).cubin


@pytest.mark.parametrize(
    ("shape", "launched", "words"),
    [
        (
            (256, 12, 197, 64),
            ["forward", "prepare", "backward"],
            "112 queries by 128 keys, in blocks that own whole heads",
        ),
        ((1, 2, 4096, 64), ["forward", "prepare", "backward", "finish"], "128 queries by 128 keys"),
    ],
    ids=["short", "long"],
)
def test_explain_says_what_is_launched(shape, launched, words):
    x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    with hopper_card() as card:
        assert pliant.explain(x, x, x, kernel_options=FLASH).kernels["backward"] == f"hopper: tiles of {words}"
        torch.autograd.grad(pliant.flex_attention(x, x, x, kernel_options=FLASH), x, x)
    assert card.launched == launched
