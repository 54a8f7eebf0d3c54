"""The examples that train a small model from nothing."""

import re
import sys


def printed_by(example, steps, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example, "--steps", str(steps)])
    __import__(example).main()
    return [[float(x) for x in re.findall(r"\d+\.\d+", line)] for line in capsys.readouterr().out.splitlines()]


def test_the_indexer_learns_to_pick_the_right_keys(monkeypatch, capsys):
    first, *_, last = printed_by("train_indexer", 100, monkeypatch, capsys)
    assert last[0] < first[0] / 4 and last[1] < first[1] / 4


def test_mean_flow_learns_to_sample_in_one_step(monkeypatch, capsys):
    ((before, after),) = printed_by("mean_flow", 100, monkeypatch, capsys)
    assert after < before / 2
