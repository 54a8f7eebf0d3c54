"""The tuner, on kernels that are only names and a clock that is only a table."""

import hashlib

import pytest
import torch

import pliant
from pliant.attention import check_call
from pliant.backends.hopper import launch_backward, launch_forward
from pliant.backends.hopper.search import kernels_for, variant_of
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


def test_a_failed_build_is_not_tried_again():
    searches = [Search(candidates=["too large"]) for _ in range(2)]
    for search in searches:
        with pytest.raises(ToolchainError, match="300 KiB"):
            tuner.select(search, {})
    assert [search.built for search in searches] == [["too large"], []]


@pytest.mark.parametrize(
    ("which", "extra", "file", "winner"),
    [
        (
            launch_forward.FORWARD_PASS,
            False,
            "f62b07cfcc378a199d5bf2cfe280df3960cf8ec9.tuned",
            "ForwardConfig(tile_queries=128, tile_keys=64, overlaps_values=True, max_strips=1, stages=2, "
            "query_stages=1)",
        ),
        (
            launch_backward.BACKWARD_PASS,
            (0,),
            "4fac2326e46284204d34b40a64e87fb0703ccd50.tuned",
            "BackwardConfig(tile_queries=64, tile_keys=128, max_strips=1, stages=3)",
        ),
    ],
    ids=["forward", "backward"],
)
def test_hopper_finds_what_the_first_release_stored(monkeypatch, tmp_path, which, extra, file, winner):
    """The files' names and contents are as that release wrote them."""
    (tmp_path / file).write_bytes(winner.encode() + hashlib.sha256(winner.encode()).digest())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H200")
    table, x = torch.zeros(2, 65), torch.zeros(1, 2, 512, 64, dtype=torch.bfloat16)
    mask = pliant.create_block_mask(lambda b, h, q, k: q >= k, None, None, 512, 512, "cpu")
    problem = check_call(x, x, x, lambda s, b, h, q, k: s + table[h, (q - k).clamp(0, 64)], mask).compile()
    unloaded = which._replace(load=lambda variant, config: config)
    assert repr(kernels_for(unloaded, variant_of(problem, extra), problem, trial=None)) == winner
