"""Runs the random mods and calls under Triton's interpreter, which takes a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_random_mods_and_calls_under_the_interpreter():
    files = [Path(__file__).with_name(name) for name in ("test_properties.py", "test_random_attention.py")]
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "interpreted", *files
    environment = {"PLIANT_EXAMPLES": "40", **os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
