"""`explain`, `plot` and `python -m pliant`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pliant
from pliant import masks, scores
from pliant.__main__ import main
from pliant.attention import check_call
from pliant.backends import hopper
from pliant.inspection.explanation import specified

SKIPPED, HIDDEN, VISIBLE, FULL = range(4)


def causal(length, block_size=128, device="cpu"):
    return pliant.create_block_mask(masks.causal, None, None, length, length, device, block_size)


def explain(length, *arguments, device="cpu", dtype=None, **options):
    query = torch.zeros(2, 2, length, 16, device=device, dtype=dtype)
    return pliant.explain(query, query, query, *arguments, **options)


def test_explain_counts_blocks_and_hidden_scores(device):
    report = explain(300, None, causal(300, device=device), device=device)
    assert report.backend == {"cpu": "cpu", "cuda": "triton"}[device]
    assert report.skipped == pytest.approx(3 / 9) and report.skipped + report.partial + report.full == pytest.approx(1)
    computed = 128 * 128 + 128 * 256 + 44 * 300
    assert report.wasted == pytest.approx(1 - 300 * 301 / 2 / computed)
    assert "33.3% skipped" in str(report) and str(report.source) in str(report)
    assert {"cpu": "struct Mod", "cuda": "def visible("}[device] in report.source.read_text()


def test_explain_samples_a_large_mask():
    report = explain(8192, None, causal(8192, 4096))
    assert report.wasted == pytest.approx(1 - 8192 * 8193 / 2 / (3 * 4096**2), abs=1e-3)


def test_explain_shows_simplified_mods_and_captures():
    table = torch.zeros(2, 300, requires_grad=True)
    report = explain(300, lambda score, b, h, q, kv: (score * 1 + table[h, kv + 0]).tanh())
    assert report.score_mod == "tanh(score + t0[h, kv_idx])"
    assert (report.mask_mod, report.full, report.wasted) == ("True", 1, 0)
    assert report.captures[0] is table and "t0: float32[2, 300], trained" in str(report)
    assert "tanh" in report.source.read_text()


def test_explain_says_why_the_reference_runs(monkeypatch):
    report = explain(8, lambda score, *_: torch.polygamma(2, score))
    assert report.backend == "reference" and "polygamma" in report.declined["compiler"] and report.source is None
    monkeypatch.setenv("CXX", "no-such-compiler")
    report = explain(8)
    assert report.backend == "reference" and "no-such-compiler" in report.declined["cpu"]


def test_the_hopper_source_needs_no_gpu():
    query = torch.zeros(1, 1, 128, 72, dtype=torch.bfloat16)
    assert "tanh" in hopper.listing(specified(check_call(query, query, query, scores.soft_cap(9.0)))[0]).text


@pytest.fixture
def drawn():
    """Plots, and returns the image."""
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    def draw(*arguments, **options):
        ax = pliant.plot(*arguments, **options)
        ax.figure.canvas.draw()
        return torch.tensor(ax.images[0].get_array().astype(float).filled(torch.nan))

    yield draw
    pyplot.close("all")


def test_plot_tells_the_kinds_of_position_apart(drawn):
    image, mask = drawn(causal(64, 16)), causal(64, 16)
    assert torch.equal(image >= VISIBLE, torch.ones(64, 64).tril().bool())
    assert [image[0, 16], image[0, 15], image[15, 0], image[16, 0]] == [SKIPPED, HIDDEN, VISIBLE, FULL]
    assert mask.kv_indices is not None and torch.equal(drawn(mask), image)  # now from its lists


def test_plot_keeps_a_thin_band_in_a_million_tokens(drawn):
    image = drawn(pliant.create_block_mask(masks.window(3), None, None, 2**20, 2**20, "cpu"))
    assert torch.equal(image != SKIPPED, torch.ones(512, 512).tril().triu(-1).bool())


def test_plot_shows_scores_where_they_are_visible(drawn):
    assert drawn(score_mod=scores.alibi(8), lengths=(2, 3), h=1).tolist() == [[0, -0.25, -0.5], [-0.25, 0, -0.25]]
    assert torch.equal(drawn(causal(64, 16), scores.alibi(8)).isnan(), torch.ones(64, 64).triu(1).bool())


def test_plot_names_bad_arguments(drawn):
    with pytest.raises(TypeError, match="create_block_mask"):
        drawn(masks.causal)
    with pytest.raises(ValueError, match="lengths"):
        drawn(score_mod=scores.alibi(8))
    with pytest.raises(IndexError, match="b=2"):
        drawn(pliant.create_block_mask(masks.causal, 2, None, 8, 8, "cpu"), b=2)


def test_info_lists_the_usable_back_ends(capsys):
    main(["info"])
    assert "float32   cpu, reference\n" in capsys.readouterr().out


def test_info_says_what_is_missing():
    environment = os.environ | {"CXX": "no-such-compiler", "PYTHONPATH": str(Path(pliant.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-m", "pliant", "info"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "C++: missing" in done.stdout and "float32   reference\n" in done.stdout


def test_clearing_the_cache_leaves_other_files(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path / "new"))
    main(["cache"])
    source = explain(8).source
    (tmp_path / "new" / "notes.txt").touch()
    main(["cache", "show"])
    assert source.exists()
    main(["cache", "clear"])
    assert [line.split(": ")[1].split(",")[0] for line in capsys.readouterr().out.splitlines()] == [
        "0 entries",
        "1 entries",
        "removed 1 entries",
    ]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["notes.txt"]
