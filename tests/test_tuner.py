"""The tuner, on kernels that are only names and a clock that is only a table."""

import pytest
import torch

from pliant.errors import ToolchainError
from pliant.runtime import tuner

TUNE = {"AUTOTUNE": True}
MILLISECONDS = {"pruned": 0.1, "too large": 0.2, "likely": 3.0, "fast": 1.0, "slow": 9.0}


class Search:
    device = torch.device("cpu")

    def __init__(self, key="small", candidates=tuple(MILLISECONDS)):
        self.key, self.candidates, self.built, self.tried = key, candidates, [], set()

    def identity(self):
        return [self.key]

    def ranked(self):
        return self.candidates

    def fits(self, config):
        return config != "pruned"

    def build(self, config):
        self.built.append(config)
        if config == "too large":
            raise tuner.DoesNotFitError("it needs 300 KiB of shared memory")
        return config

    def trial(self, kernel):
        self.tried.add(kernel)


@pytest.fixture(autouse=True)
def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("PLIANT_AUTOTUNE", raising=False)
    monkeypatch.setattr(tuner, "_chosen", {})
    monkeypatch.setattr(tuner, "_milliseconds", lambda search, kernel: search.trial(kernel) or MILLISECONDS[kernel])


def start_a_new_process():
    tuner._chosen.clear()


def test_unasked_it_builds_only_until_one_fits_and_times_nothing():
    search = Search()
    assert tuner.select(search, {}) == tuner.select(search, {}) == "likely"
    assert search.built == ["too large", "likely"] and not search.tried


def test_on_request_the_survivors_are_timed_once():
    assert tuner.select(Search(), {}) == "likely"
    first, second = Search(), Search()
    assert tuner.select(first, TUNE) == tuner.select(second, TUNE) == tuner.select(second, {}) == "fast"
    assert first.tried == {"likely", "fast", "slow"} and not second.built


def test_the_environment_asks_too_and_the_option_overrules_it(monkeypatch):
    monkeypatch.setenv("PLIANT_AUTOTUNE", "1")
    assert tuner.select(Search(), {"AUTOTUNE": False}) == "likely"
    assert tuner.select(Search(), {}) == "fast"


@pytest.mark.parametrize("options", [{}, TUNE], ids=["unasked", "asked"])
def test_a_winner_outlives_the_process_and_serves_its_own_class_alone(options):
    tuner.select(Search(), TUNE)
    start_a_new_process()
    search = Search()
    assert tuner.select(search, options) == "fast"
    assert search.built == ["fast"] and not search.tried
    assert tuner.select(Search("large"), {}) == "likely"


def test_a_winner_that_is_damaged_or_no_longer_a_candidate_is_forgotten(tmp_path):
    tuner.select(Search(), TUNE)
    start_a_new_process()
    assert tuner.select(Search(candidates=("likely", "slow")), {}) == "likely"
    start_a_new_process()
    (record,) = tmp_path.glob("*.tuned")
    record.write_bytes(record.read_bytes()[:-1])
    assert tuner.select(Search(), {}) == "likely"


def test_timing_waits_until_a_graph_has_been_captured(monkeypatch):
    search = Search()
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "is_capturing", lambda device: True)
        assert tuner.select(search, TUNE) == "likely" and not search.tried
    assert tuner.select(search, TUNE) == "fast"


@pytest.mark.parametrize(("candidates", "cause"), [(["pruned"], "fits this device$"), (["too large"], "300 KiB")])
def test_when_nothing_fits_the_back_end_declines(candidates, cause):
    with pytest.raises(ToolchainError, match=cause):
        tuner.select(Search(candidates=candidates), {})
