"""The tuner, through real calls on a back end whose kernels are only names, with a clock that is only a table."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import pliant
from pliant.backends import plans
from pliant.backends.spec import Outputs
from pliant.errors import FallbackWarning, ToolchainError
from pliant.runtime import loading, tuner

MILLISECONDS = {"too large": 0.2, "likely": 3.0, "fast": 1.0, "slow": 9.0}
NAMES = list(MILLISECONDS)


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    state = SimpleNamespace(candidates=NAMES, built=[], timed=set(), full_for=0)

    def load(name):
        state.full_for -= 1
        if state.full_for >= 0:
            raise RuntimeError("out of memory")
        return name

    class Search(NamedTuple):
        width: int

        def identities(self):
            yield [str(self.width)]

        def candidates(self):
            return state.candidates

        def build(self, config):
            state.built.append(config)
            if config == "too large":
                raise tuner.DoesNotFitError("it needs 300 KiB of shared memory")
            return loading.with_room(lambda: load(config), RuntimeError, "loading")

    def plan(spec, choose):
        number = NAMES.index(choose(Search(spec.query.shape[3])))
        return lambda inputs: Outputs(torch.full_like(inputs.query, number), None, None)

    def milliseconds(trial, device):
        state.timed.add(name := NAMES[int(trial().out.max())])
        return MILLISECONDS[name]

    backend = SimpleNamespace(NAME="named", unsupported=lambda spec: None, plan=plan)
    monkeypatch.setattr(plans, "_backend_named", lambda name: backend)
    monkeypatch.setattr(tuner, "_milliseconds", milliseconds)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("PLIANT_AUTOTUNE", raising=False)
    return state


def kernel(length=4, width=8, **options):
    """The name of the kernel that a call runs."""
    x = torch.zeros(1, 1, length, width)
    return NAMES[int(pliant.flex_attention(x, x, x, kernel_options=options).max())]


def start_a_new_process(machine):
    plans.forget()
    machine.built.clear(), machine.timed.clear()


def test_unasked_it_builds_only_until_one_fits_and_times_nothing(machine):
    assert kernel() == kernel() == kernel(length=5) == "likely"
    assert machine.built == ["too large", "likely"] and not machine.timed


def test_on_request_the_survivors_are_timed_once_and_every_earlier_plan_gives_way(machine):
    assert kernel() == kernel(length=5) == "likely"
    assert kernel(AUTOTUNE=True) == "fast" and machine.timed == {"likely", "fast", "slow"}
    machine.built.clear()
    assert kernel(AUTOTUNE=True) == kernel() == kernel(length=5) == "fast" and not machine.built


def test_the_environment_asks_too_and_the_option_overrules_it(monkeypatch):
    assert kernel() == "likely"
    monkeypatch.setenv("PLIANT_AUTOTUNE", "1")
    assert kernel(AUTOTUNE=False) == "likely"
    assert kernel() == "fast"


@pytest.mark.parametrize("options", [{}, {"AUTOTUNE": True}], ids=["unasked", "asked"])
def test_a_winner_outlives_the_process_and_serves_its_own_class_alone(machine, options):
    kernel(AUTOTUNE=True)
    start_a_new_process(machine)
    assert kernel(**options) == "fast"
    assert machine.built == ["fast"] and not machine.timed
    assert kernel(width=16) == "likely"


def test_a_winner_that_is_damaged_or_no_longer_a_candidate_is_forgotten(machine, tmp_path):
    kernel(AUTOTUNE=True)
    start_a_new_process(machine)
    machine.candidates = ["likely", "slow"]
    assert kernel() == "likely"
    start_a_new_process(machine)
    machine.candidates, (record,) = NAMES, tmp_path.glob("*.tuned")
    record.write_bytes(record.read_bytes()[:-1])
    assert kernel() == "likely"


def test_timing_waits_until_a_graph_has_been_captured(machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plans, "is_capturing", lambda device: True)
        assert kernel(AUTOTUNE=True) == "likely" and not machine.timed
    assert kernel(AUTOTUNE=True) == "fast"


@pytest.mark.parametrize(("candidates", "cause"), [([], "fits this device$"), (["too large"], "300 KiB")])
def test_when_nothing_fits_the_back_end_declines_and_builds_nothing_twice(machine, candidates, cause):
    machine.candidates = candidates
    with pytest.warns(FallbackWarning, match=cause):
        kernel(), kernel(length=5)
    assert machine.built == candidates


def test_a_full_card_is_not_held_against_a_kernel(machine):
    machine.full_for = 2
    with pytest.raises(torch.OutOfMemoryError):
        kernel()
    assert kernel() == "likely"


def test_a_load_is_tried_again_once_the_allocator_has_given_its_cache_back(machine):
    machine.full_for = 1
    assert kernel() == "likely"


def test_any_other_failure_of_a_load_lets_the_next_back_end_try():
    def refuse():
        raise RuntimeError("invalid image")

    with pytest.raises(ToolchainError, match="loading failed: invalid image"):
        loading.with_room(refuse, RuntimeError, "loading")
