"""The mode in which a Hopper card stands in for an Ampere one, as far as it can be checked without a GPU."""

# ruff: noqa: E402

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
import ampere
import report
from conftest import STAND_IN
from hopper_stand_in import hopper_card
from test_triton_compiles import attend
from triton_stand_ins import CHIPS, Compiler, StandIn

import pliant
from pliant.backends import plans
from pliant.backends.triton import tilings
from pliant.runtime import triton_launcher, tuning_records

pytestmark = pytest.mark.skipif(bool(STAND_IN), reason="it enters and leaves the mode itself")


@pytest.fixture(autouse=True)
def no_results(monkeypatch, tmp_path):
    monkeypatch.setattr(ampere, "CACHE_ROOT", tmp_path)
    monkeypatch.setattr(plans, "raises_on", lambda device: False)


def uncompiled(chip):
    gpu = StandIn(CHIPS[chip])
    gpu.load, gpu.launch = lambda *_: mock.Mock(**{"metadata.shared": 0}), lambda *_: None
    return gpu


def searches():
    attend((128, 128))
    attend((64, 64), torch.float32)
    attend((128, 128), q_len=1, backward=False)
    return list(plans._choices)


def test_the_kernels_have_amperes_instructions_and_leak_into_no_other_run(monkeypatch, tmp_path):
    """Both kernels have one tiling and one folder, so only Triton's key tells them apart."""
    monkeypatch.setattr(tilings, "ranked", lambda *_: [tilings.Tiling(64, 16, 4, 1)])
    with Compiler(CHIPS["sm_90"]).installed() as card, ampere.standing_in_for("sm_86"):
        attend((16, 16), backward=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "sm_86" / "triton"))
    with Compiler(CHIPS["sm_90"]).installed() as ordinary:
        attend((16, 16), backward=False)
    disguised, usual = card.launched[0].asm["ptx"], ordinary.launched[0].asm["ptx"]
    assert ".target sm_90" in disguised and "mma.sync" in disguised and "wgmma" not in disguised
    assert "wgmma" in usual and len(list(tmp_path.glob("sm_86/triton/*/attend.ptx"))) == 2


@pytest.mark.parametrize("name", ampere.SHARED_KIB)
def test_plans_make_amperes_choices(name):
    with uncompiled(name).installed():
        expected = [search.candidates() for search in searches()]
    with uncompiled("sm_90").installed():
        assert [search.candidates() for search in searches()] != expected
        with ampere.standing_in_for(name):
            assert [search.candidates() for search in searches()] == expected
            assert not any(choice.kernel[1].starts_early for choice in plans._choices.values())


def test_a_kernel_too_large_for_ampere_is_refused():
    card = uncompiled("sm_90")
    card.load = lambda *_: mock.Mock(**{"metadata.shared": 100 * 1024})
    with card.installed(), ampere.standing_in_for("sm_86"), pytest.raises(pliant.errors.BackendError, match="102400"):
        attend((128, 128), backward=False)


def test_the_hopper_back_end_declines():
    x, flash = torch.zeros(1, 1, 256, 64, dtype=torch.bfloat16), {"BACKEND": "FLASH"}
    with hopper_card():
        with ampere.standing_in_for("sm_80"), pytest.raises(pliant.errors.BackendError, match="stands in for sm_80"):
            pliant.explain(x, x, x, kernel_options=flash)
        assert pliant.explain(x, x, x, kernel_options=flash).backend == "hopper"


def test_tuning_results_and_caches_stay_in_the_mode(monkeypatch, tmp_path):
    before = dict(os.environ), triton_launcher.Gpu
    with uncompiled("sm_90").installed():
        with ampere.standing_in_for("sm_80"):
            assert all(os.environ[variable].startswith(str(tmp_path)) for variable in ampere.CACHES)
            for search in searches():
                tuning_records.write(next(search.identities()), search.candidates()[0])
            plans.forget()
            assert all(plans._choices[search].is_timed for search in searches())
        with mock.patch.dict(os.environ, PLIANT_CACHE_DIR=str(tmp_path / "sm_80" / "pliant")):
            assert not any(plans._choices[search].is_timed for search in searches())
    assert (dict(os.environ), triton_launcher.Gpu) == before


@pytest.mark.parametrize(("name", "words"), [("sm_70", "one of sm_80, sm_86"), ("sm_80", "needs a Hopper GPU")])
def test_the_switch_is_never_ignored(monkeypatch, name, words):
    monkeypatch.setenv("PLIANT_STAND_IN", name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises((ValueError, RuntimeError), match=words):
        ampere.install_if_asked()


def test_the_tests_can_be_collected_in_this_mode():
    on_hopper = "from torch import cuda; cuda.is_available = lambda: True; cuda.get_device_capability = lambda: (9, 0)"
    collect = "import pytest, sys; sys.exit(pytest.main(['--collect-only', '-q', sys.argv[1]]))"
    command = [sys.executable, "-c", f"{on_hopper}; {collect}", Path(__file__).with_name("test_triton.py")]
    done = subprocess.run(command, env=os.environ | {"PLIANT_STAND_IN": "sm_86"}, capture_output=True, text=True)
    assert done.returncode == 0 and "stood in for sm_86" in done.stdout, done.stdout


def test_the_report_names_the_mode_and_holds_it_to_its_own_targets():
    entries = {name: {"ms": ms, "mib": 1} for name, ms in {"pliant": 1.0, "flex": 1.2, "SDPA-flash": 1.02}.items()}
    row = {"forward": entries, "failures": {}, "flops": 1e9}
    results = {"card": "H100", "torch": "2", "dtype": "bfloat16", "rows": dict.fromkeys(["gqa2k", "alibi", "vit"], row)}
    verdicts = lambda text: [line.split(" | ")[-1].removesuffix(" |") for line in text.splitlines()[4:7]]
    assert verdicts(report.table(results)) == ["1.02†"] * 3
    text = report.table(results | {"stand_in": "sm_86"})
    assert text.startswith("H100 standing in for sm_86")
    assert verdicts(text) == ["1.02 (SDPA-flash)", "1.20† (flex)", "1.02"]
