"""The quick part of the sweep in `families.py`, and the models that must be refused."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from oracle import dense_attention

import pliant

transformers = pytest.importorskip("transformers")

import families  # noqa: E402
import tiny_models  # noqa: E402

# Each stands for a way to use the mask or the attention interface.
DECODERS = "doge gpt2 deepseek_v4 deepseek_v32 qwen3_next llama4_text whisper"
ENCODERS = "bert vit clip beit bridgetower"
LATE_STATIC_CACHE = "deepseek_v4", "llama4_text"  # in transformers 5.17 they have none, even with eager attention


@pytest.fixture(autouse=True)
def registered():
    pliant.integrations.transformers.register()


def tiny(family, implementation):
    return tiny_models.build(family, next(tiny_models.configurations(family))(), implementation)


@pytest.mark.parametrize("family", DECODERS.split())
def test_a_decoder_matches_eager_attention(family):
    verdict, uses = families.judge(family)
    assert verdict == families.MATCHES
    assert uses == list(families.USES) or (family in LATE_STATIC_CACHE and uses == list(families.USES)[:-1])


@pytest.mark.parametrize("family", ENCODERS.split())
def test_an_encoder_matches_eager_attention(family):
    assert families.judge(family) == (families.MATCHES, ["forward", "gradients"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "t5", "deepseek_v4", "deepseek_v32"])
def test_output_attentions_gives_eager_attentions_weights(family):
    config = next(tiny_models.configurations(family))()
    eager, inputs = families.eager_model(family, config)
    models = families.twin(family, config, eager, "pliant"), eager
    results = (model(**inputs, output_attentions=True) for model in models)
    got, expected = ([x for name in result if "attentions" in name for x in result[name]] for result in results)
    assert expected and families.difference(got, expected) <= families.TOLERANCE


@pytest.mark.parametrize(
    ("groups", "name", "block_size"), [(1, "indices", 1), (2, "indices", 1), (3, "block_indices", 4)]
)
def test_an_indexers_picks_become_an_index_mask(groups, name, block_size):
    """Twelve query heads share four key heads. An indexer pads its picks with -1, and with blocks past the keys."""
    q, k, v = (torch.randn(2, heads, 22, 16) for heads in (12, 4, 4))
    picks = torch.randint(-2, 22 // block_size + 3, (2, groups, 22, 5))
    layer = SimpleNamespace(indexer=SimpleNamespace(block_size=block_size))
    causal = transformers.AttentionMaskInterface()["pliant"](batch_size=2, q_length=22, kv_length=22)
    with mock.patch.object(families.adaptor, "flex_attention", wraps=pliant.flex_attention) as attention:
        out = transformers.AttentionInterface()["pliant"](layer, q, k, v, causal, **{name: picks})[0]
    assert attention.call_args.args[3] is None and (1, block_size) == attention.call_args.args[4].BLOCK_SIZE
    is_picked = (picks[..., None] == torch.arange(22) // block_size).any(-2).tril().repeat_interleave(12 // groups, 1)
    expected = dense_attention(q.double(), k.double(), v.double(), None, lambda *_: is_picked)[0]
    torch.testing.assert_close(out.transpose(1, 2), expected.float())


def test_the_sweep_finds_a_dropped_mask(monkeypatch):
    monkeypatch.setattr(families.adaptor, "sparse_if_possible", lambda *_: None)
    with pytest.raises(AssertionError, match="differs"):
        families.judge("llama")


@pytest.mark.parametrize("family", ["bloom", "mpt", "mpnet", "deberta-v2", "sam", "git", "speecht5"])
def test_a_model_with_attention_of_its_own_is_refused(family):
    with torch.device("meta"):
        name = type(tiny(family, "eager")).__name__
        with pytest.raises(ValueError, match=f'{name} cannot use attn_implementation="pliant"'):
            tiny(family, "pliant")


def test_from_pretrained_refuses_too(tmp_path):
    tiny("bloom", "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"BloomForCausalLM .*pliant"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="pliant")


def test_a_model_without_attention_loads():
    assert families.judge("mamba") == (families.NO_ATTENTION, [])


def test_a_block_indexer_hides_padding():
    """In some releases it lets a query pick nothing but padding, where only SDPA gives zeros."""
    verdict, uses = families.judge("minimax_m3_vl_text")
    assert verdict in (families.MATCHES, families.MATCHES_SDPA) and uses == list(families.USES)


def test_a_block_indexer_follows_a_change_of_implementation():
    model = tiny("minimax_m3_vl_text", "eager")
    tiny_models.randomize(model)
    inputs = families.padded(next(tiny_models.input_choices(model)), "right")
    expected = families.gradients(model, inputs)
    for implementation in "pliant", "sdpa":
        model.set_attn_implementation(implementation)
        assert families.difference(families.gradients(model, inputs), expected) <= families.TOLERANCE
    indexers = [x.indexer for x in model.modules() if getattr(x, "indexer", None)]
    assert indexers and all(x.config is model.config for x in indexers)
