"""Random calls against the oracle. PLIANT_CASES sets how many each test tries."""

import pytest
import torch
from conftest import HALF_DTYPES, IS_INTERPRETED, NEEDS_GPU, NEEDS_HOPPER, Backend
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from random_attention import cases, check_case
from random_mods import seeded
from variations import varied  # noqa: F401

HOPPER, TRITON = Backend("FLASH", "cuda", HALF_DTYPES), Backend("TRITON", "cuda", (*HALF_DTYPES, torch.float32))
PLAIN = {"score": None, "dropout_p": 0.0, "has_sinks": False, "is_deterministic": False, "scale": None}
DOCUMENTS = st.sampled_from(["documents", "lists"])  # which share a mod
DROPPING = st.sampled_from([0.1, 0.5])
MANY_KEYS = st.integers(100, 700)  # or a table would sum the known error of many lone keys under dropout
WHOLE_TILES = st.tuples(*[st.sampled_from([128, 256])] * 2)
ODD_BLOCKS = st.tuples(*[st.integers(0, 90).map(lambda n: 2 * n + 1)] * 2)

# On a GPU, each test keeps to what a few kernels can do.
# fmt: off
KERNELS = {
    "hopper-dense": (HOPPER, {"dtype": torch.float16, "widths": (128, 128), "mask": None}),
    "hopper-band": (HOPPER, {"widths": (64, 64), "mask": "band", "has_sinks": st.booleans()}),
    "hopper-lists": (HOPPER, {"widths": (128, 128), "mask": DOCUMENTS, "is_deterministic": st.booleans()}),
    "hopper-gathered": (HOPPER, {"widths": (192, 128), "mask": "gathered", "dropout_p": DROPPING}),
    "hopper-capped": (HOPPER, {"widths": (256, 256), "mask": "band", "score": "capped", "scale": -0.05}),
    "hopper-relative": (HOPPER, {"widths": (40, 56), "mask": DOCUMENTS, "score": "relative", "dropout_p": DROPPING,
                                 "kv_len": MANY_KEYS}),
    "hopper-matrix": (HOPPER, {"widths": (96, 32), "mask": "band", "score": "matrix", "is_deterministic": True}),
    "hopper-fine": (HOPPER, {"widths": (64, 64), "mask": DOCUMENTS, "block_size": (64, 64), "softmax": st.booleans(),
                             "kv_len": st.integers(900, 1300)}),
    "triton-band": (TRITON, {"widths": (128, 128), "mask": "band", "block_size": WHOLE_TILES, "has_sinks": True}),
    "triton-lists": (TRITON, {"dtype": torch.float32, "widths": (20, 33), "mask": DOCUMENTS, "block_size": ODD_BLOCKS}),
    "triton-relative": (TRITON, {"widths": (64, 64), "mask": None, "score": "relative", "dropout_p": DROPPING,
                                 "is_deterministic": st.booleans()}),
}
# fmt: on


def try_cases(backend, strategy, count):
    @settings(seeded("PLIANT_CASES", count), phases=[Phase.generate])  # shrinking would take minutes
    @given(strategy)
    def holds(case):
        check_case(backend, case)

    holds()


def test_any_call(backend):
    if backend.device == "cuda" and backend.name != "REFERENCE":
        pytest.skip("each call would compile")
    if IS_INTERPRETED:
        try_cases(backend, cases(backend.dtypes, 140, most_heads=2, dtype=torch.float32, group=st.integers(1, 2)), 3)
    else:
        try_cases(backend, cases(backend.dtypes, 300), 12)


def test_any_call_with_index_masks_tangents_or_no_softmax(varied):
    fields = {
        "mask": st.sampled_from(["indices", "band", None]),
        "softmax": st.booleans(),
        "has_tangents": st.booleans(),
    }
    if varied.name == "TRITON":  # few kernels to compile, and few programs to interpret
        fields |= {"dtype": torch.float32, "widths": (32, 16), "score": "relative", "q_len": st.integers(1, 20)}
        fields |= {"scale": None, "dropout_p": 0.1, "is_deterministic": False, "block_size": (128, 128)}
    try_cases(varied, cases(varied.dtypes, 200, most_heads=2, **fields), 4 if IS_INTERPRETED else 12)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=NEEDS_HOPPER if name.startswith("hopper") else NEEDS_GPU) for name in KERNELS]
)
def test_many_shapes_on_few_kernels(name):
    backend, fixed = KERNELS[name]
    try_cases(backend, cases(backend.dtypes[:1], 700, **PLAIN | fixed), 100)
