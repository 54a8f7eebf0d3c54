"""Runs Triton's kernels on the CPU. Triton chooses its interpreter on import, so that takes a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def run_interpreted(*arguments, **defaults):
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments
    environment = defaults | dict(os.environ, TRITON_INTERPRET="1")
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_the_kernels_under_the_interpreter():
    run_interpreted("test_triton.py")


def test_the_serving_kernels_under_the_interpreter():
    run_interpreted("test_triton_serving.py")


def test_the_element_wise_functions_under_the_interpreter():
    run_interpreted("-k", "interpreted", "test_functions.py")


def test_random_mods_and_calls_under_the_interpreter():
    run_interpreted("-k", "interpreted", "test_properties.py", "test_random_attention.py", PLIANT_EXAMPLES="40")


def test_the_streaming_kernels_under_the_interpreter():
    run_interpreted("-k", "(one_tile and not 64) or own_gradients or out_of_range or 49-False", "test_short_rows.py")


def test_the_variations_under_the_interpreter():
    run_interpreted(
        "test_triton_variations.py",
        "test_without_softmax.py::test_split_keys",
        "test_without_softmax.py::test_a_weight_of_zero_has_a_gradient",
        "test_index_masks.py::test_decoding_and_the_maxima",
        "test_weights.py::test_plain",
        "test_forward_mode.py::test_without_softmax",
        "test_forward_mode.py::test_dual_tensors_with_any_strides",
    )
