"""`attn_implementation="pliant"` against `"eager"`, on tiny random models."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from conftest import NEEDS_GPU, Backend
from oracle import dense_attention, dropout_pattern

import pliant
from pliant.integrations import lazy_mask

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": None}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = DECODER | {"sliding_window": 20}
CONFIGURATIONS = {
    "llama": DECODER,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 7},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "doge": DECODER | {"keep_window_size": 2048},
    "gpt2": SIZES | {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "modernbert": SIZES | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0, "eos_token_id": None},
    "gemma4_text": WINDOWED
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"global_head_dim": 16, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8},
}
HEADS = {"modernbert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}
LENGTH = 140  # more than one block


@pytest.fixture(autouse=True)
def registered():
    pliant.integrations.transformers.register()


def twins(name, device="cpu", **changes):
    """The model with pliant, and with eager attention."""
    config = transformers.AutoConfig.for_model(name, **CONFIGURATIONS[name] | changes)
    head = getattr(transformers, HEADS.get(name, "AutoModelForCausalLM"))
    models = [head.from_config(copy.deepcopy(config), attn_implementation=x).to(device) for x in ("pliant", "eager")]
    models[0].load_state_dict(models[1].state_dict())
    return models


def left_padded(device="cpu"):
    tokens = torch.randint(3, 50, (2, LENGTH), device=device)
    is_token = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [131]], device=device)
    return {"input_ids": tokens * is_token, "attention_mask": is_token.long()}


def assert_close(got, expected):
    assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


def assert_same_training(models, inputs, kept):
    results = []
    for model in models:
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=AssertionError):
            logits = model.train()(**inputs).logits[kept]
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ("llama", "mistral", "gemma2", "gpt_oss", "modernbert", "t5")]
    + [pytest.param("gpt_oss", "cuda", marks=NEEDS_GPU)],
)
def test_logits_and_gradients_with_left_padding(name, device):
    inputs = left_padded(device)
    kept = inputs["attention_mask"].bool()
    if name == "t5":
        inputs["decoder_input_ids"], kept = torch.randint(50, (2, 9), device=device), ...
    assert_same_training(twins(name, device), inputs, kept)


def test_packed_documents_stay_apart():
    models, tokens = twins("llama"), torch.randint(50, (1, LENGTH))
    positions = torch.cat([torch.arange(n) for n in (100, 1, 39)])[None]
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    assert_same_training(models, inputs, ...)
    assert_close(models[0](**inputs).logits[:, 101:], models[1](tokens[:, 101:]).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "t5", "gemma4_text"])
def test_generate(name, cache):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= left_padded() | {"cache_implementation": cache, "disable_compile": True}
    got, expected = (model.eval().generate(**options) for model in twins(name))
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


def test_generate_may_compile_its_decoding_step():
    compiled = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiled._compile_all_devices = True
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"} | left_padded()
    ours, eager = twins("mistral", num_hidden_layers=1)
    assert torch.equal(ours.eval().generate(**options, compile_config=compiled), eager.eval().generate(**options))


def test_a_static_cache_may_advance_before_the_mask_is_read():
    tokens, results = torch.randint(50, (1, 12)), []
    for model in twins("llama"):
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        with torch.no_grad():
            results.append(torch.cat([model(part, None, None, cache).logits for part in tokens.split(4, 1)], 1))
    assert_close(*results)


def test_a_callers_own_dense_mask():
    (ours, eager), tokens = twins("llama"), torch.randint(50, (2, 30))
    visible = (torch.rand(2, 1, 30, 30) < 0.5) | torch.eye(30, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    for mask in visible, additive:
        assert_close(ours(tokens, attention_mask=mask).logits, eager(tokens, attention_mask=additive).logits)


@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -1e9, -torch.inf])
@pytest.mark.parametrize("given_as", ["attention_mask", "position_bias"])
def test_a_row_that_a_float_mask_hides_has_no_gradient(hidden, given_as):
    inputs, seed = [torch.randn(2, 2, 30, 16, requires_grad=True) for _ in range(3)], torch.randn(2, 2, 30, 16)
    visible = torch.ones(2, 1, 30, 30).tril().bool() & (torch.arange(30) >= torch.tensor([0, 9]).view(2, 1, 1, 1))
    arguments = {"attention_mask": None, given_as: torch.where(visible, 0, hidden)}
    out = transformers.AttentionInterface()["pliant"](torch.nn.Module(), *inputs, **arguments)[0].transpose(1, 2)
    exact = dense_attention(*(x.double() for x in inputs), None, lambda b, h, i, j: visible[b, 0, i, j])[0]
    results = ([x, *torch.autograd.grad(x, inputs, seed.to(x.dtype))] for x in (out, exact))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


def test_dropout_in_training_alone():
    """The eager model is given pliant's pattern in place of its own."""
    (ours, eager), inputs = twins("llama", attention_dropout=0.25, num_hidden_layers=1), left_padded()
    is_token = inputs["attention_mask"].bool()
    assert_close(*(model.eval()(**inputs).logits[is_token] for model in (ours, eager)))
    kept = dropout_pattern(Backend("CPU", "cpu", (torch.float32,)), 0.25, 2, 4, LENGTH, LENGTH)
    with mock.patch("torch.nn.functional.dropout", lambda weights, p, training: weights * kept / (1 - p)):
        assert_same_training((ours, eager), inputs, is_token)


# ---- The mask that a model gets


def masks_of(device="cpu"):
    """A padded causal mask from pliant, and the same from transformers."""
    arguments = {"batch_size": 2, "q_length": LENGTH, "kv_length": LENGTH, "device": device}
    arguments["attention_mask"] = left_padded(device)["attention_mask"].bool()
    return [transformers.AttentionMaskInterface()[name](**arguments) for name in ("pliant", "eager")]


def assert_attends_as(mask, dense):
    q_len, kv_len = max(dense.shape[2], 3), dense.shape[3]
    inputs = [torch.randn(len(dense), 2, length, 16) for length in (q_len, kv_len, kv_len)]
    visible = (dense > -1e9).expand(-1, -1, q_len, -1)
    expected = dense_attention(*(x.double() for x in inputs), None, lambda b, h, i, j: visible[b, 0, i, j])[0]
    out = transformers.AttentionInterface()["pliant"](torch.nn.Module(), *inputs, mask)[0]
    assert_close(out.transpose(1, 2), expected)


def stays_sparse():
    return mock.patch.object(lazy_mask, "create_mask", side_effect=AssertionError("the dense mask was built"))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: torch.cat([x, x], dim=-1),
        lambda x: torch.ones(()).where(x == 0, other=x),
        lambda x: x[1, 0, ::2],
        lambda x: x[:, :, 3:, :-5].clone(),
        lambda x: x.to(torch.bool),
        lambda x: torch.from_numpy(x.numpy()),
        copy.deepcopy,
    ],
)
def test_a_mask_has_the_values_of_eager_attentions(use):
    assert torch.equal(*map(use, masks_of()))


@pytest.mark.parametrize(
    "use", [lambda x: x[1:, :, 3:, :-5], lambda x: x.to("cpu").contiguous().detach(), lambda x: x.to(torch.bfloat16)]
)
def test_a_mask_stays_sparse_when_it_is_cut_or_cast(use):
    with stays_sparse():
        assert_attends_as(*map(use, masks_of()))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_mask_stays_sparse_on_another_device(device):
    with stays_sparse():
        assert_attends_as(*(x.to("cpu") for x in masks_of(device)))


def test_a_mask_may_broadcast_over_the_queries():
    assert_attends_as(*(x[:, :, -1:, :] for x in masks_of()))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_an_edit_of_a_mask_takes_effect(mode):
    with mode():
        masks = masks_of()
        cuts = [x[:, :, :50, :] for x in masks]
        for mask in masks:
            mask[:, :, :, :20][0].fill_(0)
        assert_attends_as(*masks)
        assert_attends_as(*cuts)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_a_usual_model_builds_no_dense_mask(name):
    model, inputs = twins(name)[0], left_padded()
    with stays_sparse():
        model(**inputs).logits.sum().backward()
        for cache in "dynamic", "static":
            model.generate(**inputs, max_new_tokens=2, cache_implementation=cache, disable_compile=True)


def gradient_of(model, inputs):
    model.train()(**inputs).logits[inputs["attention_mask"].bool()].sin().sum().backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_may_offload_their_inputs(reentrant):
    """GPT-2 hands its layers the mask by position, so a checkpoint would copy it like any activation."""
    (ours, eager), inputs = twins("gpt2"), left_padded()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with stays_sparse(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert_close(gradient_of(ours, inputs), gradient_of(eager, inputs))


def test_a_training_step_compiles_with_checkpoints():
    (ours, eager), inputs = twins("gpt2", num_hidden_layers=1), left_padded() | {"use_cache": False}
    ours.gradient_checkpointing_enable()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(*(gradient_of(model, inputs) for model in (compiled, eager)))


@torch.no_grad()
def test_a_model_that_reads_its_mask_compiles():
    (ours, eager), inputs = twins("doge"), left_padded() | {"use_cache": False}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(*(model(**inputs).logits[inputs["attention_mask"].bool()] for model in (compiled, eager)))


@pytest.mark.parametrize("name", ["llama", "doge"])
def test_a_whole_model_exports(name):
    (ours, eager), inputs = twins(name, num_hidden_layers=1), left_padded() | {"use_cache": False}
    program, is_token = torch.export.export(ours.eval(), (), inputs), inputs["attention_mask"].bool()
    assert_close(*(model(**inputs).logits[is_token] for model in (program.module(), eager.eval())))
    program.graph.eliminate_dead_code()
    shapes = [getattr(node.meta.get("val"), "shape", ())[-2:] for node in program.graph.nodes]
    assert ((LENGTH, LENGTH) in shapes) == (name == "doge")
