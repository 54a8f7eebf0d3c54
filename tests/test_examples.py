"""The examples on SmolLM2's real weights, and the gallery."""

import sys
from pathlib import Path

import pytest
import torch

import pliant

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol():
    pliant.integrations.transformers.register()
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def run(monkeypatch, example, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    __import__(example).main()


def test_real_weights_give_eager_logits_and_gradients(smol):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)("Rivers run to the sea.", return_tensors="pt").input_ids
    results = []
    for implementation in "pliant", "eager":
        smol.set_attn_implementation(implementation)
        output = smol(tokens, labels=tokens)
        results.append([output.logits, *torch.autograd.grad(output.loss, list(smol.parameters()))])
    assert max((got - expected).norm() / expected.norm() for got, expected in zip(*results, strict=True)) < 1e-4


@pytest.mark.usefixtures("smol")
def test_fine_tuning_lowers_the_loss(monkeypatch, capsys, tmp_path):
    (tmp_path / "notes.txt").write_text("Pliant owls knit quartz. " * 20)
    run(monkeypatch, "finetune_packed", "--data", tmp_path, "--steps", 2, "--length", 32)
    before, _, after = capsys.readouterr().out.split()[-3:]
    assert float(after) < 0.9 * float(before)


def test_fine_tuning_names_a_file_that_is_not_utf8(monkeypatch, tmp_path):
    (tmp_path / "good.txt").write_text("café", encoding="utf-8")
    (tmp_path / "latin.txt").write_text("café au lait", encoding="latin-1")
    with pytest.raises(SystemExit, match=r"latin\.txt is not UTF-8 text, at byte 3"):
        run(monkeypatch, "finetune_packed", "--data", tmp_path)


@pytest.mark.usefixtures("smol")
def test_paged_generation_equals_generate(monkeypatch, capsys):
    run(monkeypatch, "generate_paged", "Hello!", "Name a fruit.", "Why?", "--tokens", 4, "--pages", 6, "--budget", 24)
    printed = capsys.readouterr().out
    assert "All 3 answers equal" in printed
    assert printed.index("1 joins") < printed.index("0 leaves") < printed.index("2 joins")


@pytest.mark.parametrize("budget", [5, 40])
def test_paged_generation_accepts_drafts_from_both_guesses(monkeypatch, budget):
    """With few words, a tiny random model repeats itself often."""
    import generate_paged

    sizes = {"vocab_size": 5, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3, eos_token_id=None)
    model, prompts = transformers.LlamaForCausalLM(config).eval(), torch.randint(5, (3, 30))
    expected = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=24, do_sample=False)
    transformers.AttentionInterface.register("pliant_pages", generate_paged.paged_attention)
    model.set_attn_implementation("pliant_pages")
    cache, nodes, find_path = generate_paged.cache_for(model, 8, 54), set(), generate_paged.accepted_path
    monkeypatch.setattr(generate_paged, "accepted_path", lambda *x: nodes.update(find_path(*x)) or find_path(*x))
    with torch.inference_mode():
        answers = dict(generate_paged.serve(model, cache, prompts.tolist(), budget, 24, end=-1))
    assert [answers[number] for number in range(3)] == expected[:, 30:].tolist()
    assert {1, 4} <= nodes and cache.free_pages == 8


def test_the_gallery_shows_the_whole_library_as_it_is():
    pytest.importorskip("matplotlib")
    import gallery

    docs, names = Path(__file__).parents[1] / "docs", {*pliant.masks.__all__, *pliant.scores.__all__}
    assert {path.stem for path in (docs / "gallery").iterdir()} == names
    assert (docs / "gallery.md").read_text(encoding="utf-8") == gallery.page()
