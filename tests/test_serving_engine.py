"""transformers' continuous batching on pliant, against `generate` with eager attention."""

from unittest import mock

import pytest
import torch
from conftest import NEEDS_GPU
from test_transformers import registered, transformers, twins  # noqa: F401

from pliant.integrations import continuous_batching
from pliant.serving import VarlenPlan

NEW_TOKENS = 5


def prompts():
    """The last begins as the first does, so the engine may share their pages."""
    tokens = [torch.randint(3, 50, (length,)).tolist() for length in (70, 3, 41, 1)]
    return [*tokens, [*tokens[0][:50], 7]]


def served(model, inputs, **changes):
    """The budget is below the longest prompt, so batches mix chunks with single tokens."""
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    has_pages = hasattr(transformers.ContinuousBatchingConfig, "page_size")  # which 5.17 calls blocks
    sizes = {"page_size" if has_pages else "block_size": 16, "num_blocks": 64, "max_batch_tokens": 32}
    results = model.generate_batch(inputs, generation, transformers.ContinuousBatchingConfig(**sizes | changes))
    errors = [result.error for result in results.values()]
    assert errors == [None] * len(inputs), errors
    return [result.generated_tokens for result in results.values()]


def generated(model, inputs):
    rows = [torch.tensor([tokens], device=model.device) for tokens in inputs]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [model.generate(x, attention_mask=torch.ones_like(x), **options)[0, x.shape[1] :].tolist() for x in rows]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch_gives_the_tokens_of_generate(name, device):
    (ours, eager), inputs = twins(name, device), prompts()
    assert served(ours, inputs) == generated(eager.eval(), inputs)
    assert ours.config._attn_implementation == "pliant"


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_engine_replays_cuda_graphs(device):
    (ours, eager), inputs = twins("gemma2", device), prompts()
    assert served(ours, inputs, use_cuda_graph=True) == generated(eager.eval(), inputs)


def packed_layer(model, layer, **extras):
    attend, tokens = transformers.AttentionInterface()["pliant"], torch.randn(1, 2, 8, 16)
    return attend(model.model.layers[layer].self_attn, tokens, tokens, tokens, None, read_index=[], **extras)


def test_layers_share_a_plan_for_one_pass():
    model, edges = twins("llama")[0], torch.tensor([0, 3, 8])
    with mock.patch.object(continuous_batching, "VarlenPlan", wraps=VarlenPlan) as made:
        for passes in 1, 2:
            for layer in 0, 1:
                packed_layer(model, layer, cu_seq_lens_q=edges.clone(), cu_seq_lens_k=edges)
            assert made.call_count == passes


def test_what_the_engine_cannot_pack_is_named():
    model, edges = twins("llama")[0], torch.tensor([0, 8])
    with pytest.raises(NotImplementedError, match="continuous batching with the `position_bias` of LlamaAttention"):
        packed_layer(model, 0, cu_seq_lens_q=edges, cu_seq_lens_k=edges, position_bias=torch.zeros(1, 2, 8, 8))
    with pytest.raises(NotImplementedError, match="update the cache, and LlamaAttention does not"):
        packed_layer(model, 0, cu_seq_lens_q=edges, cu_seq_lens_k={"full_attention": edges})


def test_a_model_that_makes_its_own_mask_is_refused():
    with pytest.raises(AssertionError, match="continuous batching with the `attention_mask` of DogeAttention"):
        served(twins("doge")[0], prompts())


def test_other_implementations_are_treated_as_before():
    eager, inputs = twins("llama")[1], prompts()[:2]
    assert served(eager, inputs) == generated(eager, inputs)
    eager.set_attn_implementation("flex_attention")
    with pytest.raises(ValueError, match=r"flex_attention.* is not supported"):
        served(eager, inputs)
