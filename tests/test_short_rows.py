"""The paths that many short rows take on a GPU. Their thresholds are lowered, so that small calls reach them."""

import math

import pytest
import torch
from conftest import HALF_DTYPES, IS_INTERPRETED, NEEDS_GPU, Backend, on_hopper
from hypothesis import strategies as st
from oracle import assert_accurate, check, dense_attention, outputs_and_gradients
from random_attention import cases, deterministic
from test_random_attention import PLAIN, try_cases

import pliant
from pliant.attention import check_call
from pliant.backends import plans, streaming
from pliant.backends.hopper import config, short_rows
from pliant.backends.spec import Trained, Upstream
from pliant.torch_ops.tracing import traced

causal = lambda b, h, q, k: q >= k
matrix = lambda s, b, h, q, k, bias: s + bias[h, q, k]


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    for name in "_MANY_SLICES", "_MIN_SHARERS", "_MIN_SCORES":
        monkeypatch.setattr(streaming, name, 2)
    monkeypatch.setattr(short_rows, "_WORTH_A_KERNEL", 0)
    monkeypatch.setattr(short_rows, "_usual_time", lambda *_: math.inf)


@pytest.fixture(
    params=[
        pytest.param(None, id="interpreted" if IS_INTERPRETED else "gpu", marks=() if IS_INTERPRETED else NEEDS_GPU)
    ]
)
def triton():
    if not IS_INTERPRETED:
        yield Backend("TRITON", "cuda", HALF_DTYPES)
        return
    from triton_stand_ins import Interpreter, complete_the_interpreter

    complete_the_interpreter()
    with Interpreter().installed():
        yield Backend("TRITON", "cpu", (torch.float16,))


def searches():
    return list(plans._choices)


def triton_roles():
    return {x.kind.work.role.name for x in searches() if hasattr(x, "kind")}


def padding(backend, batch, length):
    """The first entry has no keys at all."""
    ends = torch.linspace(0, length, batch, device=backend.device).long()
    return lambda b, h, q, k: k < ends[b]


MANY = 5 if IS_INTERPRETED else 700


@pytest.mark.parametrize(("q_len", "kv_len", "width"), [(16, 16, 32), (9, 30, 40), (49, 49, 32), (64, 17, 128)])
def test_one_tile(triton, q_len, kv_len, width):
    inputs = triton.inputs(MANY, 4, q_len, kv_len, width, kv_heads=2)
    check(triton, *inputs, mask_mod=padding(triton, MANY, kv_len), use_lse=True)
    assert triton_roles() == {"STREAMING_FORWARD", "STREAMING_BACKWARD"}


def test_one_tile_of_small_blocks_with_dropout_sinks_and_shared_keys(triton):
    q, k, v = triton.inputs(2, MANY, 40, 33)
    sinks = triton.randn(MANY, dtype=torch.float32)
    check(triton, q, k[:1], v[:1], mask_mod=causal, block_size=8, dropout_p=0.5, sinks=sinks)


def windows(backend, length):
    """Swin's bias and shift mask, and a gain for each batch entry. Only the table's gradient can wait in registers."""
    index, shift = torch.randint(30, (length, length), device=backend.device), backend.randn(2, length, length)
    trained = [backend.randn(*shape, dtype=torch.float32) for shape in ((30, 2), (MANY,))]
    return lambda s, b, h, q, k, table, gain: s * gain[b].tanh() + table[index[q, k], h] + shift[b % 2, q, k], trained


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("length", [49, 70])
def test_a_gathered_table_among_other_captures(triton, length, is_deterministic):
    score_mod, trained = windows(triton, length)
    with deterministic(is_deterministic):
        check(triton, *triton.inputs(MANY, 2, length, width=32), score_mod, causal, trained=trained)
    assert triton_roles() & {"STREAMING_BACKWARD", "CAPTURE_GRADIENTS"}


@pytest.mark.parametrize("length", [30, 100])
def test_a_bias_that_the_heads_share(triton, length):
    score_mod = lambda s, b, h, q, k, bias, by_distance: s + bias[b, q, k] + by_distance[q - k + length]
    trained = [triton.randn(2, length, length), triton.randn(2 * length, dtype=torch.float32)]
    check(triton, *triton.inputs(2, 9, length), score_mod, trained=trained)
    assert any(x.extras.streams_heads for x in searches())


def test_an_index_out_of_range_spoils_only_its_own_rows(triton, monkeypatch):
    monkeypatch.setattr(plans, "raises_on", lambda device: False)
    for length in 20, 70:
        index, table = torch.zeros(length, length, dtype=torch.int64, device=triton.device), triton.randn(3)
        index[7, 5] = 3
        score_mod = lambda s, b, h, q, k, index=index, table=table: s + table[index[q, k]]
        out = pliant.flex_attention(*triton.inputs(4, 2, length), score_mod, kernel_options=triton.options)
        assert torch.equal(out.isnan().any(-1), (torch.arange(length, device=out.device) == 7).expand(4, 2, -1))


@pytest.mark.parametrize("q_len", [40, 70])
def test_some_of_a_rows_keys_get_their_own_gradients(triton, q_len):
    """Context parallelism asks for these. A kernel must then take delta from the output, and not from its own keys."""
    (q, k, v), table = triton.inputs(1, 2, q_len, 100), triton.randn(100, dtype=torch.float32)
    score_mod, seeds = lambda s, b, h, q, k: s + table[k], [(triton.randn(*q.shape), None)]
    out, lse = pliant.flex_attention(q, k, v, score_mod, return_lse=True, kernel_options=triton.options)
    call = check_call(q, k[:, :, :50], v[:, :, :50], score_mod, kernel_options=triton.options)
    settings, upstream = call.settings._replace(has_all_keys=False), Upstream(out, lse, *seeds[0])
    got = plans.backward(settings, traced(call), Trained((0,)), upstream).key
    dense = lambda *x: dense_attention(*x, score_mod)
    exact, plain = (outputs_and_gradients(dense, x, seeds)[0][3] for x in ([y.double() for y in (q, k, v)], [q, k, v]))
    assert_accurate("dk", got, exact[:, :, :50], plain[:, :, :50], q.dtype)


# ---- Hopper

hopper = Backend("FLASH", "cuda", HALF_DTYPES)


def owns_heads():
    return any(isinstance(getattr(x.kernel, "config", None), config.HeadsConfig) for x in plans._choices.values())


@on_hopper
@pytest.mark.parametrize(
    ("q_len", "kv_len", "width"), [(197, 197, 64), (1500, 77, 40), (77, 700, 64), (257, 257, 80), (90, 90, 128)]
)
def test_tiles_that_fit(q_len, kv_len, width):
    check(hopper, *hopper.inputs(33, 8, q_len, kv_len, width), use_lse=True)
    assert owns_heads()


@on_hopper
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(("together", "split_tiles"), [(1, 1), (2, 2), (4, 8), (1, 32)])
def test_any_split_of_the_queries_and_group_of_heads(monkeypatch, width, together, split_tiles):
    """Some tiles of queries see nothing, and some tiles of keys are seen by nobody."""
    monkeypatch.setattr(short_rows, "is_costly", lambda program: False)
    schedules = short_rows._schedules
    is_chosen = lambda x: x.heads_per_group == together and x.split_tiles <= split_tiles
    monkeypatch.setattr(
        short_rows, "_schedules", lambda *a: [(-x.split_tiles, x) for _, x in schedules(*a) if is_chosen(x)]
    )
    mask_mod = lambda b, h, q, k: (q // 128 % 3 != 1) & (k // 128 != 1 + b) & (q % 700 + 200 > k)
    inputs, sinks = hopper.inputs(3, 8, 4300, 500, width, kv_heads=2), torch.randn(8, device="cuda")
    check(hopper, *inputs, mask_mod=mask_mod, sinks=sinks, use_lse=True)
    assert owns_heads()


@on_hopper
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_trained_table_with_dropout(is_deterministic):
    score_mod = lambda s, b, h, q, k, table: s + table[h, (q - k).clamp(-20, 20) + 20]
    inputs, table = hopper.inputs(40, 4, 200), torch.randn(4, 41, device="cuda")
    with deterministic(is_deterministic):
        check(hopper, *inputs, score_mod, padding(hopper, 40, 200), trained=[table], dropout_p=0.5)
    assert owns_heads()


@on_hopper
@pytest.mark.parametrize("length", [144, 197, 384])
def test_a_shared_matrix_takes_both_back_ends(length):
    auto = hopper._replace(name="AUTO")
    check(auto, *auto.inputs(64, 4, length, width=32), matrix, trained=[auto.randn(4, length, length)])
    check(hopper, *auto.inputs(3, 4, length, width=32), matrix, causal, trained=[auto.randn(4, length, length)])
    index = torch.randint(50, (length, length), device="cuda")
    gathered = lambda s, b, h, q, k, table: s + table[index[q, k], h]
    check(auto, *auto.inputs(128, 4, length, width=32), gathered, trained=[auto.randn(50, 4, dtype=torch.float32)])
    assert owns_heads() and triton_roles() == {"CAPTURE_GRADIENTS"}


@pytest.mark.parametrize(
    ("name", "longest", "fixed"),
    [
        ("TRITON", 64, {"widths": (32, 32), "mask": "band", "score": "matrix", "block_size": (64, 64)}),
        ("TRITON", 64, {"widths": (40, 24), "mask": "lists", "block_size": (7, 5), "dropout_p": 0.5}),
        ("FLASH", 700, {"widths": (64, 64), "mask": "lists", "score": "matrix"}),
        ("FLASH", 260, {"widths": (64, 64), "mask": None}),
    ],
    ids=["one tile", "one tile of lists", "whole heads", "fitted"],
)
@on_hopper
def test_random_calls(name, longest, fixed):
    backend = hopper._replace(name=name)
    try_cases(backend, cases(backend.dtypes[:1], longest, **PLAIN | {"has_sinks": st.booleans()} | fixed), 40)


@on_hopper
@pytest.mark.parametrize(("q_len", "kv_len", "is_masked"), [(300, 376, True), (130, 504, False), (700, 72, True)])
def test_a_resident_bias(q_len, kv_len, is_masked):
    """Under the mask, batch entries skip different tiles, and some whole rows of them."""
    mask_mod = (lambda b, h, q, k: (k // 128 + q // 128 + b) % 3 != 0) if is_masked else None
    inputs, bias = hopper.inputs(37, 5, q_len, kv_len, 32), hopper.randn(5, q_len, kv_len)
    check(hopper, *inputs, matrix, mask_mod, trained=[bias])
    assert any(isinstance(x.kernel.config, config.ResidentBiasConfig) for x in plans._choices.values())
