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


@pytest.mark.usefixtures("smol")
def test_paged_generation_equals_generate(monkeypatch, capsys):
    run(monkeypatch, "generate_paged", "Hello!", "Name a fruit.", "Why?", "--tokens", 4, "--pages", 6)
    printed = capsys.readouterr().out
    assert "All 3 answers equal" in printed
    assert printed.index("1 joins") < printed.index("0 leaves") < printed.index("2 joins")


def test_the_gallery_shows_the_whole_library_as_it_is():
    pytest.importorskip("matplotlib")
    import gallery

    docs, names = Path(__file__).parents[1] / "docs", {*pliant.masks.__all__, *pliant.scores.__all__}
    assert {path.stem for path in (docs / "gallery").iterdir()} == names
    assert (docs / "gallery.md").read_text(encoding="utf-8") == gallery.page()
