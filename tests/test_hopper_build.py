"""Compiles the CUDA kernels, which needs no GPU, and reads ptxas's report."""

import re
from pathlib import Path

import pytest
import test_functions
import test_mods
import torch
from hopper_stand_in import backward_of, hopper_card
from test_fine_masks import HOPPER, dilated, window

import pliant
from pliant.attention import check_call
from pliant.backends import hopper
from pliant.backends.hopper import config, search, source
from pliant.backends.spec import PageTable
from pliant.compiler.binding import bind
from pliant.compiler.render.c import CUDA_HEADERS, POSITION_ARGUMENTS, render_captures, render_function
from pliant.compiler.trace.tracer import trace
from pliant.inspection.explanation import specified
from pliant.runtime import cuda
from pliant.runtime.files import read_files
from pliant.runtime.nvrtc import Source, compile_source
from pliant.runtime.structs import Declarations
from pliant.sparsity import cuda_kernels

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with PyTorch's CUDA builds")

LENGTH = 8192
ids, slopes, table = torch.zeros(LENGTH, dtype=torch.int32), torch.zeros(16), torch.zeros(16, 257)
causal = lambda b, h, q, k: q >= k
MODS = {
    "dense": (None, None),
    "causal": (None, causal),
    "documents": (None, lambda b, h, q, k: (q >= k) & (ids[q] == ids[k])),
    "neighbourhood": (None, lambda b, h, q, k: ((q // 96 - k // 96).abs() < 7) & ((q % 96 - k % 96).abs() < 7)),
    "alibi": (lambda s, b, h, q, k: s + slopes[h] * (k - q), causal),
    "softcap": (lambda s, b, h, q, k: 30 * torch.tanh(s / 30), causal),
    "relative_bias": (lambda s, b, h, q, k: s + table[h, (q - k).clamp(-128, 128) + 128], causal),
}
matrix, buckets = torch.empty(LENGTH, LENGTH), torch.zeros(LENGTH, dtype=torch.int64)
MODS |= {
    "matrix": (lambda s, b, h, q, k: s + matrix[q, k], causal),
    "buckets": (lambda s, b, h, q, k: s + table[h, buckets[(q - k).abs()]], causal),
}


def program_of(score_mod, mask_mod):
    return bind(trace(score_mod, mask_mod, torch.float32, torch.device("cpu")), (2, 16, LENGTH, LENGTH)).program


def fitting(configs, operands):
    return [choice for choice in configs if choice.shared_bytes(operands) <= config.MAX_SHARED_BYTES]


def sources(name, qk_width, v_width, dtype=torch.bfloat16, trained=(), most=1, **policies):
    program = search._for_hoisting(program_of(*MODS[name]))
    bias = config.bias_itemsize(program, max(qk_width, v_width))
    operands = config.Operands(
        dtype, qk_width, v_width, MODS[name][1] is not None, True, bias_itemsize=bias, **policies
    )
    forward = fitting(config.forward_configs(operands, program), operands)[:most]
    backward = fitting(config.backward_configs(operands, program), operands)[:most]
    queries = [] if operands.sums_queries else fitting(config.query_configs(operands, program), operands)[:most]
    assert forward and backward
    return [
        *(source.forward_source(program, operands, choice, False) for choice in forward),
        *(source.backward_source(program, operands, choice, trained) for choice in backward),
        *(source.query_source(program, operands, choice, None) for choice in queries),
    ]


def complaints(log):
    spills = [line for line in log.splitlines() if re.search(r"[1-9]\d* bytes spill", line)]
    return spills + [line for line in log.splitlines() if re.search(r"C75\d\d|warning", line)]


STANDARD = [
    *((name, width, width, torch.bfloat16) for name in MODS for width in (64, 128)),
    *(("causal", width, width, torch.float16) for width in (64, 128)),
    *(("causal", *widths, torch.bfloat16) for widths in ((32, 32), (96, 96), (192, 128), (256, 256))),
]


@pytest.mark.parametrize(("name", "qk_width", "v_width", "dtype"), STANDARD, ids=str)
def test_no_spills_and_no_serialised_products(name, qk_width, v_width, dtype):
    for kernel in sources(name, qk_width, v_width, dtype):
        assert complaints(compile_source(kernel).log) == [], kernel.name


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("policies", [{"drops": True}, {"sums_queries": False}], ids=["dropout", "repeatable"])
def test_nor_with_dropout_or_repeatable_gradients(width, policies):
    for kernel in sources("causal", width, width, **policies):
        log = compile_source(kernel).log
        assert complaints(log) == [], kernel.name
        assert re.search("Used 1[26]8 registers", log)  # with fewer, the consumers would wait for theirs for ever


@pytest.mark.parametrize("width", [64, 128])
def test_a_trained_bias_keeps_the_products_asynchronous(width):
    """It may spill a few registers: summing by diagonals needs more than the products leave, and still pays."""
    assert "C75" not in compile_source(sources("relative_bias", width, width, trained=(0,))[1]).log


@pytest.mark.parametrize("name", ["matrix", "buckets", "relative_bias"])
def test_a_bias_is_staged_and_costs_a_score_no_load(name):
    for kernel in sources(name, 128, 128):
        logit = re.search(r"float logit\(.*?\n}", kernel.files["mods.h"], re.DOTALL)[0]
        assert "hoisted[0]" in logit and "fetch" not in logit


def test_the_report_shows_a_kernel_that_is_short_of_registers():
    program, operands = program_of(None, causal), config.Operands(torch.bfloat16, 64, 128, True, True)
    cramped = config.ForwardConfig(192, 128, overlaps_values=True, max_hoisted=0)
    assert complaints(compile_source(source.forward_source(program, operands, cramped, False)).log)


def test_every_candidate_of_the_tuner_compiles():
    for kernel in sources("relative_bias", 64, 64, most=None):
        assert compile_source(kernel).cubin


def test_some_candidate_fits_every_head_size_and_mod():
    many = lambda s, b, h, q, k: (
        s * table[h, (q - k) % 257] + table[0, k % 257] * s + table[1, (k - q) % 257] + table[2, q % 257]
    )
    program = program_of(lambda s, b, h, q, k: many(s, b, h, q, k) + matrix[q, k], causal)
    for qk_width in range(16, config.MAX_WIDTH + 1, 16):
        for v_width in range(16, config.MAX_WIDTH + 1, 16):
            bias = config.bias_itemsize(program, max(qk_width, v_width))
            operands = config.Operands(torch.bfloat16, qk_width, v_width, True, True, bias_itemsize=bias)
            assert fitting(config.forward_configs(operands, program), operands), operands
            assert fitting(config.backward_configs(operands, program), operands), operands
            repeatable = operands._replace(sums_queries=False)
            assert fitting(config.backward_configs(repeatable, program), repeatable), operands
            assert fitting(config.query_configs(repeatable, program), repeatable), operands


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_mask_kernels_compile(architecture):
    program = program_of(*MODS["documents"])
    for kernel in (
        cuda_kernels.build_source(program, architecture),
        *(cuda_kernels.fixed_source(name, architecture) for name in ("pack", "retile", "blank_repeats")),
        source.tile_lists_source(),
    ):
        assert complaints(compile_source(kernel).log) == []
        names = re.findall(r"__global__ .*?void (\w+)", kernel.files[kernel.name])
        assert names and all(Declarations(kernel.files).parameters_of(name).size for name in names)


LANGUAGE = {name: group for name, group in test_mods.GROUPS.items() if name != "python"}
for dtype in torch.float32, torch.float64:
    LANGUAGE[f"library in {dtype}"] = {
        name: lambda s, b, h, q, k, t, f=test_functions.FUNCTIONS[name], n=arity, dtype=dtype: f(*[s.to(dtype)] * n)
        for arity, names in test_functions.OWN_OPS.items()
        for name in names
    }


@pytest.mark.parametrize("group", LANGUAGE)
def test_the_whole_mod_language_compiles_as_cuda(group):
    tables, functions = test_mods.Tables("cpu"), []
    for number, mod in enumerate(LANGUAGE[group].values()):
        program = program_of(lambda *at, mod=mod: mod(*at, tables), None)
        assert config.size_of(program) <= config.MAX_MOD_SIZE
        body = render_function("score", f"{POSITION_ARGUMENTS}, float score", program.score, program.layouts)
        kernel = "__global__ void run(Captures c, int* i, float* x) { *x = score(c, *i, i[1], i[2], i[3], i[4], *x); }"
        captures = render_captures(program.layouts, program.parameter_types)
        functions.append(f"namespace mod{number} {{ {captures} {body} {kernel} }}")
    files = read_files(*CUDA_HEADERS) | {"mods.cu": "\n".join(['#include "mod_support.cuh"', *functions])}
    assert compile_source(Source("mods.cu", files, "sm_90a")).log.count("Compiling entry") == len(functions)


def test_a_mod_that_would_take_minutes_to_compile_is_declined(monkeypatch):
    monkeypatch.setattr(cuda, "is_nvidia", lambda device: True)
    monkeypatch.setattr(cuda, "card", lambda index: cuda.Card((9, 0), 132, 2**25))
    x = torch.zeros(1, 1, 8, 64, dtype=torch.bfloat16)
    waves = lambda count: lambda s, b, h, q, k: s + sum(torch.sin(s * n) for n in range(2, 2 + count))
    assert hopper.unsupported(specified(check_call(x, x, x, waves(3)))[0]) is None
    assert "too long to compile" in hopper.unsupported(specified(check_call(x, x, x, waves(30)))[0])


@pytest.mark.parametrize(("width", "height"), [(64, 128), (64, 112), (128, 64)])
def test_blocks_that_own_heads_keep_their_products_asynchronous(width, height):
    """Their scheduler, which runs far ahead of the consumers, spills a few of its 24 registers."""
    program, operands = program_of(*MODS["causal"]), config.Operands(torch.bfloat16, width, width, True, True)
    log = compile_source(source.backward_source(program, operands, config.HeadsConfig(height, 0), ())).log
    assert "C75" not in log and max(map(int, re.findall(r"(\d+) bytes spill", log))) <= 64


@pytest.mark.parametrize(
    ("architecture", "left_out"), [("sm_80", ("bias_tile", "quantize")), ("sm_89", ("bias_tile",))], ids=str
)
def test_the_common_headers_need_nothing_of_hopper(architecture, left_out):
    """Ada is the first architecture that rounds to float8, as quantize.cuh does."""
    kernel = sources("relative_bias", 64, 64, trained=(0,))[1]
    common = sorted((Path(source.__file__).parent / "kernels/common").glob("*.cuh"))
    text = "".join(f'#include "{name}"\n' for name in ("config.h", *(x.name for x in common if x.stem not in left_out)))
    files = {name: kernel.files[name] for name in ("config.h", "mods.h")} | read_files(*CUDA_HEADERS, *common)
    of_forward = "constexpr int TRACKS_MAX = 0, IS_INT8 = 1, IS_PLAIN_SCORE = 1, VALUE_PARTS = 1;\n"
    assert compile_source(Source("common.cu", files | {"common.cu": of_forward + text}, architecture)).cubin


PLANNED = {
    "small tiles": (window(128), 128, 16, {}),
    "heads that share a tile": (window(128), 64, 2, {}),
    "an order": (dilated(4, 2048), 64, 16, {}),
    "no softmax": (causal, 128, 16, {"score_mod": pliant.scores.sigmoid(-9.0), "softmax": False}),
    "8 bits": (causal, 128, 16, {"quantize": True}),
    "8 bits with a mod": (causal, 64, 16, {"score_mod": MODS["softcap"][0], "quantize": True}),
}


@pytest.mark.parametrize("name", PLANNED)
def test_the_kernels_that_a_plan_chooses_do_not_spill(name):
    """But for two words of the 8-bit kernel's producers, which have 24 registers and run ahead."""
    mask_mod, width, kv_heads, options = PLANNED[name]
    q, k = (torch.empty(1, heads, LENGTH, width, dtype=torch.bfloat16) for heads in (16, kv_heads))
    mask = pliant.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "cpu")
    with hopper_card(registers=255) as card:
        call = check_call(q, k, k, block_mask=mask, enable_gqa=True, kernel_options=HOPPER.options, **options)
        forward = specified(call)[0]
        for spec in forward, backward_of(forward):
            hopper.plan(spec, lambda search: search.build(search.candidates()[0]))
    assert {"forward.cu", "backward.cu"} <= {kernel.name for kernel in card.loaded}
    has_eight_bits = lambda kernel: "EIGHT_BITS" in kernel.files.get("config.h", "")
    assert any(map(has_eight_bits, card.loaded)) == ("quantize" in options)
    for kernel in card.loaded:
        log, allowed = compile_source(kernel).log, 8 if has_eight_bits(kernel) else 0
        assert "C75" not in log and max(map(int, re.findall(r"(\d+) bytes spill", log))) <= allowed, kernel.name


def planned_for_serving(name):
    empty = lambda *shape: torch.empty(shape, dtype=torch.bfloat16)
    heads, q_len, kv_heads, width = (128, 1, 1, 576) if "latent" in name else (64, 16, 8, 128)
    is_paged, words = "pages" in name, torch.zeros(64, 128, dtype=torch.int32)
    k, table = empty(64, kv_heads, 16 if is_paged else 2048, width), PageTable(words, words[:, 0].contiguous())
    mask = pliant.create_block_mask(causal, None, None, q_len, 2048, "cpu")
    mask = pliant.create_index_mask(words[:, None, None], 2048) if "chosen" in name else mask
    options = {"enable_gqa": True, "table": table if is_paged else None}
    return specified(check_call(empty(64, heads, q_len, width), k, k[..., :512], None, mask, **options))[0]


@pytest.mark.parametrize("name", ["drafts", "pages", "latent", "latent pages", "chosen latent keys"])
def test_the_kernels_for_serving_do_not_spill(name):
    with hopper_card() as card:
        spec = planned_for_serving(name)
        assert hopper.beats_triton(spec)
        hopper.plan(spec, lambda search: search.build(search.candidates()[0]))
    assert complaints(compile_source(card.loaded[0]).log) == []


def test_the_crowded_configuration_does_not_spill():
    program, operands = program_of(*MODS["causal"]), config.Operands(torch.bfloat16, 192, 128, True, True)
    assert complaints(compile_source(source.backward_source(program, operands, config.CROWDED, ())).log) == []
