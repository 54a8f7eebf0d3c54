"""`python -m pliant check`, mostly on the reference back end, which needs no compile."""

import getpass
import math
import warnings
from pathlib import Path

import pytest
import torch
from conftest import NEEDS_GPU
from oracle import dense_attention

from pliant.__main__ import main
from pliant.backends import plans
from pliant.errors import FallbackWarning
from pliant.inspection import check, check_cases, oracle
from pliant.sparsity import build

CASES = {case.name: case for case in check_cases.COMPARED}
TRAINED, DECODING = CASES["window, trained table"], CASES["decoding, padding, ALiBi"]
TIMED = CASES["causal, grouped heads"]._replace(name="timed", dtype=torch.float32, shape=(1, 2, 40, 8), kv_len=40)


@pytest.fixture
def report(monkeypatch, capsys):
    """Runs the command on some cases, and gives its exit status and its lines."""
    monkeypatch.setitem(plans._PREFERRED, "cpu", ())
    monkeypatch.setattr(build, "_BUILDERS", {})

    def run(*cases, timed=()):
        monkeypatch.setattr(check_cases, "COMPARED", cases)
        monkeypatch.setattr(check_cases, "timed", lambda device: timed)
        try:
            status = main(["check", "--device", "cpu"]) or 0
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().out.splitlines()

    return run


def line_of(case, lines):
    return next(line for line in lines if line.startswith(f"  {case.name}"))


def test_every_case_passes_and_nothing_private_is_printed(report):
    status, lines = report(*CASES.values(), timed=[TIMED])
    assert status == 0 and lines[-1] == "All passed." and f"torch {torch.__version__}" in lines[1]
    assert all(" ok " in line_of(case, lines) for case in CASES.values())
    times = [float(word) for word in line_of(TIMED, lines).partition("pliant")[2].split() if word not in ("/", "SDPA")]
    assert len(times) == 4 and min(times) > 0
    assert not {getpass.getuser(), str(Path.home()), str(Path.cwd())} & set(" ".join(lines).split())


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_whole_check(device, capsys):
    main(["check", "--device", device])
    text = capsys.readouterr().out
    assert torch.cuda.get_device_name() in text and "reference" not in text and text.endswith("All passed.\n")


def spoiled(x, factor):
    """A copy with one wrong row."""
    x = x.clone()
    x.view(-1, x.shape[-1])[-1] *= factor
    return x


@pytest.mark.parametrize("factor", [1.25, math.nan])
def test_one_wrong_row_of_the_output_is_caught(report, monkeypatch, factor):
    attend = check.flex_attention
    monkeypatch.setattr(check, "flex_attention", lambda *inputs, **rest: spoiled(attend(*inputs, **rest), factor))
    status, lines = report(DECODING)
    assert status == 1 and "WRONG" in line_of(DECODING, lines) and lines[-1] == "1 FAILED."


@pytest.mark.parametrize("field", ["query", "key", "value", "captures"])
def test_one_wrong_row_of_a_gradient_is_caught(report, monkeypatch, field):
    backward = plans.backward

    def wrong_backward(*arguments):
        grads = backward(*arguments)
        wrong = (spoiled(grads.captures[0], 1.25),) if field == "captures" else spoiled(getattr(grads, field), 1.25)
        return grads._replace(**{field: wrong})

    monkeypatch.setattr(plans, "backward", wrong_backward)
    status, lines = report(TRAINED, DECODING)
    assert status == 1 and "WRONG" in line_of(TRAINED, lines) and " ok " in line_of(DECODING, lines)


def test_it_goes_on_after_a_case_raises_and_tells_of_warnings(report):
    def broken_mask(device):
        warnings.warn("no compiler in /opt/secret/bin", FallbackWarning, stacklevel=1)
        raise RuntimeError(f"cannot read '{Path.home()}/secret/kernel.py':\n{'source ' * 200}\nthe reason")

    broken = TRAINED._replace(mask=broken_mask)
    status, lines = report(broken, DECODING)
    assert status == 1 and " ok " in line_of(DECODING, lines) and "secret" not in "".join(lines)
    line = line_of(broken, lines)
    assert "RAISED RuntimeError: cannot read '<path>'" in line and line.endswith("the reason") and len(line) < 600
    assert "    FallbackWarning: no compiler in <path>" in lines


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see /home/ann lee/work/a.py now", "see <path> now"),
        (r"in C:\Users\ann\a.py, or ./work/a.py", "in <path> or <path>"),
        ("cc -I/srv/ann/include", "cc <path>"),
        ("AMD Instinct MI300X, 1 / 2, and/or", "AMD Instinct MI300X, 1 / 2, and/or"),
    ],
)
def test_paths_are_removed(monkeypatch, text, shown):
    monkeypatch.setenv("HOME", "/home/ann lee")
    assert check.without_paths(text) == shown


def test_an_absent_device_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", "cuda:99"])
    assert "there is no 'cuda:99' here, only cpu" in capsys.readouterr().err


def test_its_oracle_agrees_with_the_tests_own():
    leaves = TRAINED.leaves(TRAINED.tensors()[0], torch.float64)
    arguments = *leaves[:3], *TRAINED.mods(leaves)
    torch.testing.assert_close(oracle.dense_attention(*arguments), dense_attention(*arguments)[0])
