"""What pliant 0.2.0 stored still opens, whole. It wrote `released/` under torch 2.14, from `released_calls.py`."""

import hashlib
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import ALL_DTYPES, Backend
from hopper_stand_in import hopper_card
from oracle import check, dense_attention, dropout_pattern
from random_attention import deterministic
from released_calls import LENGTH, TUNED, causal, documents, mask_of, relative, tuned_call

import pliant
from pliant.backends import plans
from pliant.compiler import binding
from pliant.runtime import tuning_records

RELEASED = Path(__file__).with_name("released")
CPU = Backend("CPU", "cpu", ALL_DTYPES)


@pytest.mark.parametrize("form", ["planes", "lists"])
def test_a_saved_mask(form):
    mask = torch.load(RELEASED / "masks.pt")[form]
    check(CPU, *CPU.inputs(1, 2, LENGTH), block_mask=mask, visible=documents)


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="PyTorch does not read a later release's programs")
def test_an_exported_program():
    layer = torch.export.load(RELEASED / "layer.pt2").module()
    inputs = [x.requires_grad_() for x in CPU.inputs(1, 2, LENGTH, width=16)]
    factors = dropout_pattern(CPU, 0.25, 1, 2, LENGTH, LENGTH) / 0.75
    got = layer(*inputs, mask_of(documents))
    leaves = *inputs, layer.table, layer.sinks
    q, k, v, table, sinks = (x.double() for x in leaves)
    first = dense_attention(q, k, v, lambda *at: relative(*at, table), documents, sinks=sinks)[0]
    exact = first.float(), dense_attention(q, k, v, None, causal, 0.3, factors=factors)[0].float()
    seeds = [torch.randn_like(x) for x in got]
    results = [(*outputs, *torch.autograd.grad(outputs, leaves, seeds)) for outputs in (got, exact)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    binding._variants.cache_clear(), binding._bound.cache_clear()  # as in a new process, numbers are still literals
    return tmp_path


def choices_in_training(inputs, arguments, backend):
    out = pliant.flex_attention(*inputs, **arguments, kernel_options={"BACKEND": backend})
    out.backward(torch.zeros_like(out))
    return list(plans._choices.values())


@pytest.mark.parametrize(("name", "is_deterministic"), [*((name, False) for name in TUNED), ("relative", True)])
def test_tuning_results(cache, monkeypatch, name, is_deterministic):
    triton = pytest.importorskip("triton")
    from triton_stand_ins import CHIPS, StandIn

    zipfile.ZipFile(RELEASED / "tunings.zip").extractall(cache)
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(plans, "raises_on", lambda device: False)
    gpu = StandIn(CHIPS["sm_90"])
    gpu.load = gpu.launch = lambda *_: None
    with deterministic(is_deterministic):
        with gpu.installed():
            choices = choices_in_training(*tuned_call(name), "TRITON")
        with hopper_card():
            choices += [] if name == "decoding" else choices_in_training(*tuned_call(name), "FLASH")
    assert len(choices) >= 3 and all(choice.is_timed for choice in choices)


def test_amperes_tuning_results_are_named_by_the_same_code_as_hoppers(monkeypatch):
    pytest.importorskip("triton")
    from triton_stand_ins import CHIPS, StandIn

    from pliant.backends.triton.search import Search

    digests, build, bias = [], Search.build, torch.zeros(512)
    monkeypatch.setattr(Search, "build", lambda x, *rest: digests.append(next(x.identities())[2]) or build(x, *rest))
    monkeypatch.setattr(plans, "raises_on", lambda device: False)
    for chip in "sm_80", "sm_90":
        gpu, inputs = StandIn(CHIPS[chip]), torch.zeros(3, 1, 2, 512, 64, dtype=torch.bfloat16)
        gpu.load = gpu.launch = lambda *_: None
        with gpu.installed():
            pliant.flex_attention(*inputs, lambda s, b, h, q, k: s + bias[k], kernel_options={"BACKEND": "TRITON"})
    assert len(digests) == 2 and digests[0] == digests[1]


FIRST_RELEASE = {
    "f62b07cfcc378a199d5bf2cfe280df3960cf8ec9.tuned": b"ForwardConfig(tile_queries=128, tile_keys=64, "
    b"overlaps_values=True, max_strips=1, stages=2, query_stages=1)",
    "4fac2326e46284204d34b40a64e87fb0703ccd50.tuned": b"BackwardConfig(tile_queries=64, tile_keys=128, max_strips=1, "
    b"stages=3)",
}


def test_hopper_finds_what_the_first_release_stored(cache):
    for file, winner in FIRST_RELEASE.items():
        (cache / file).write_bytes(winner + hashlib.sha256(winner).digest())
    inputs, arguments = tuned_call("relative")
    with hopper_card():
        choices = choices_in_training(inputs, arguments, "FLASH")
    assert [tuning_records.name_of(choice.kernel.config) for choice in choices] == list(FIRST_RELEASE.values())
