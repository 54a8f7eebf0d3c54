"""The demo, as a user runs it."""

import re
import sys

import pytest
import torch
import train_lm


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_lm.py", *map(str, arguments)])
    train_lm.main()


def test_the_loss_falls_on_a_users_documents(monkeypatch, capsys, tmp_path):
    (tmp_path / "nested").mkdir()
    (tmp_path / "windows.txt").write_bytes("\ufeffnaïve café\r\n".encode("utf-16") * 40)
    (tmp_path / "nested" / "short").write_text("ab")
    (tmp_path / "empty").touch()
    (tmp_path / ".hidden").write_text("not a document")
    run(monkeypatch, "--data", tmp_path, "--steps", 12)
    printed = capsys.readouterr().out
    assert printed.startswith("2 documents") and re.search(r"back end: (cpu|hopper|triton)\n", printed)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", printed).groups())
    assert last < 0.7 * first


@pytest.mark.parametrize(
    ("name", "cause"), [("missing", "does not exist"), (".", "is empty"), (".file", "is not a folder")]
)
def test_a_folder_without_documents_is_an_error(monkeypatch, tmp_path, name, cause):
    (tmp_path / ".file").write_text("hidden")
    with pytest.raises(SystemExit, match=cause):
        run(monkeypatch, "--data", tmp_path / name)


def test_windows_learn_directions_from_their_bias():
    import train_windows

    assert train_windows.train(train_windows.with_pliant, torch.device("cpu"), 100)[0] > 0.9


def test_the_video_example_reports_its_window(capsys):
    import video_window

    video_window.compare(video_window.Video((4, 16, 16), (2, 4, 8), 1, torch.float32), "cpu")
    printed = capsys.readouterr().out
    assert "Each of 1024 tokens sees 6.2% of them" in printed
    assert float(re.search(r"(\S+)% skipped", printed)[1]) >= 50
