"""Masks and programs survive being copied, stored and moved, and what an earlier release stored still loads."""

import copy
import io
import json
import pickle

import pytest
import torch
from compiled import assert_same, run_python
from conftest import ALL_DTYPES, Backend
from oracle import check, dense_attention, grid
from test_masks import KV_LISTS, hard_mods
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask
from torch.utils import _pytree as pytree

import pliant
from pliant.errors import FallbackWarning

CPU = Backend("CPU", "cpu", ALL_DTYPES)


def saved_and_loaded(mask, **options):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "torch.save": saved_and_loaded,
    "pytree": lambda mask: pytree.tree_map(torch.clone, mask),
    "pytree methods": lambda mask: pytree.tree_map(lambda x: x.detach().to("cpu", non_blocking=False), mask).to(
        mask.to_dense().device
    ),
    "there and back": lambda mask: mask.to("cpu").to(mask.to_dense().device),
}


def documents(device):
    mask_mod = hard_mods(device)["documents"]
    return pliant.create_block_mask(mask_mod, 2, None, 300, 300, device, (64, 32)), mask_mod


@pytest.mark.parametrize("as_lists", [False, True], ids=["planes", "lists"])
@pytest.mark.parametrize("way", COPIES)
def test_a_mask_survives(backend, way, as_lists):
    mask, _ = documents(backend.device)
    if as_lists:
        mask.full_kv_num_blocks[1] = 0
    twin = COPIES[way](mask)
    assert type(twin) is pliant.BlockMask and (twin.shape, twin.BLOCK_SIZE) == (mask.shape, mask.BLOCK_SIZE)
    inputs = backend.inputs()
    assert torch.equal(*(pliant.flex_attention(*inputs, None, x, kernel_options=backend.options) for x in (twin, mask)))
    assert all(torch.equal(getattr(twin, name), getattr(mask, name)) for name in KV_LISTS)


def test_a_deep_copy_is_independent():
    mask, _ = documents("cpu")
    counts = mask.kv_num_blocks
    copy.deepcopy(mask).kv_num_blocks.zero_()
    assert counts.any()


@pytest.mark.parametrize("name", hard_mods("cpu"))
def test_a_stored_mod_is_the_same_mod(name):
    mask_mod, shape = hard_mods("cpu")[name], (2, 2, 300, 300)
    stored = saved_and_loaded(pliant.create_block_mask(mask_mod, 2, 2, 1, 1, "cpu")).mask_mod
    expected = mask_mod(*grid(*shape, "cpu")).expand(shape)
    assert torch.equal(pliant.create_mask(stored, *shape, "cpu"), expected)
    assert torch.equal(stored(*grid(*shape, "cpu")).expand(shape), expected)


def test_a_stored_mask_moves_with_its_captures(backend):
    mask = saved_and_loaded(documents("cpu")[0])
    for moved in mask.to(backend.device), saved_and_loaded(mask, map_location=backend.device):
        check(backend, *backend.inputs(), block_mask=moved, visible=documents(backend.device)[1])


def test_a_stored_mask_keeps_its_manners():
    mask = pliant.create_block_mask(lambda b, h, q, k: q + b >= k, None, None, 8, 8, "cpu", separate_full_blocks=False)
    mask.note = "mine"
    twin, x = saved_and_loaded(mask), torch.zeros(2, 1, 8, 4)
    assert twin.note == "mine" and twin.full_kv_indices is None
    with pytest.raises(ValueError, match="Pass B=2"):
        pliant.flex_attention(x, x, x, block_mask=twin)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        pliant.flex_attention(x, x, x, block_mask=saved_and_loaded(mask[0]))


def coprime(b, h, q, k):
    return torch.gcd(q + 1, k + 1) == 1


def test_a_mod_outside_the_language_is_pickled_as_it_is():
    with pytest.warns(FallbackWarning):
        mask = pliant.create_block_mask(coprime, None, None, 8, 8, "cpu")
    assert pickle.loads(pickle.dumps(mask)).mask_mod is coprime


def test_stored_and_flattened_masks_under_compile():
    def model(q, k, v, mask):
        return pliant.flex_attention(q, k, v, block_mask=pytree.tree_map(torch.clone, mask))

    torch.compiler.reset()
    compiled, inputs = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(3, 2, 1, 300, 8)
    for mask in documents("cpu")[0], saved_and_loaded(documents("cpu")[0]):
        assert_same(compiled, model, *(x.requires_grad_() for x in inputs), mask)


def test_pytorchs_flattening_methods():
    mask, mask_mod = documents("cpu")
    for cls in TorchBlockMask, pliant.BlockMask:
        twin = cls._unflatten(*mask._flatten())
        assert type(twin) is cls
        check(CPU, *CPU.inputs(), block_mask=twin, visible=mask_mod)


TIMES = 1000 + torch.arange(20.0)  # bfloat16 cannot tell neighbours apart


def recent(b, h, q, k):
    return (TIMES[q] - TIMES[k]).abs() < 3


class Casting(torch.nn.Module):
    def forward(self, batch):
        batch = pytree.tree_map_only(torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, batch)
        return pliant.flex_attention(*[batch["x"].double()] * 3, block_mask=batch["mask"])


RUNS = {
    "eager": lambda model, batch: model,
    "compiled": lambda model, batch: torch.compile(model, backend="aot_eager", fullgraph=True),
    "exported": lambda model, batch: torch.export.export(model, (batch,)).module(),
    "strictly exported": lambda model, batch: torch.export.export(model, (batch,), strict=True).module(),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_cast_of_a_batch_does_not_reach_its_mask(run):
    torch.compiler.reset()
    x = torch.randn(1, 1, 20, 4).bfloat16().double()
    batch = {"x": x, "mask": pliant.create_block_mask(recent, None, None, 20, 20, "cpu", 8)}
    torch.testing.assert_close(RUNS[run](Casting(), batch)(batch), dense_attention(x, x, x, None, recent)[0])


def test_a_mask_is_one_leaf():
    mask, _ = documents("cpu")
    (leaf,), spec = pytree.tree_flatten({"mask": mask})
    assert isinstance(leaf, pliant.BlockMask) and not hasattr(leaf, "dtype")
    assert pytree.tree_unflatten([leaf], spec)["mask"] is mask
    assert pytree.tree_map_only(TorchBlockMask, lambda x: x.shape, [mask]) == [mask.shape]
    leaf.kv_num_blocks.zero_(), leaf.full_kv_num_blocks.zero_()
    assert not mask.to_dense().any()


def test_stacked_masks_under_vmap():
    mods = [lambda b, h, q, k, limit=limit: k <= limit[q] for limit in torch.randint(20, (2, 20))]
    masks = [pliant.create_block_mask(mod, None, None, 20, 20, "cpu", 8) for mod in mods]
    x, stacked = torch.randn(1, 1, 20, 4).double(), pytree.tree_map(lambda *xs: torch.stack(xs), *masks)
    got = torch.vmap(lambda mask: pliant.flex_attention(x, x, x, block_mask=mask))(stacked)
    torch.testing.assert_close(got, torch.stack([dense_attention(x, x, x, None, mod)[0] for mod in mods]))


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_a_mask_is_the_output_of_an_exported_program(strict):
    class Create(torch.nn.Module):
        def forward(self, x):
            return pliant.create_block_mask(pliant.noop_mask, None, None, len(x), len(x), "cpu", 2)

    mask = torch.export.export(Create(), (LIMIT,), strict=strict).module()(LIMIT)
    assert mask.full_kv_num_blocks.tolist() == [[[2, 2]]]


def collate(batch):
    ids = torch.tensor(batch)
    return pliant.create_block_mask(lambda b, h, q, k: ids[q] // 3 == ids[k] // 3, None, None, 6, 6, "cpu", 2)


def test_a_mask_comes_out_of_a_data_loader():
    (mask,) = torch.utils.data.DataLoader(range(6), 6, collate_fn=collate, num_workers=1)
    assert mask.to_dense().tolist() == [[[[1, 1, 0], [1, 1, 1], [0, 1, 1]]]]
    assert pliant.create_mask(mask.mask_mod, 1, 1, 6, 6, "cpu").sum() == 18


def test_import_pliant_is_enough_to_load(tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return pliant.flex_attention(x, x, x, lambda s, b, h, q, k: s - k)

    torch.export.save(torch.export.export(Attend(), (torch.ones(1, 1, 4, 4),)), tmp_path / "attend.pt2")
    torch.save(documents("cpu")[0], tmp_path / "mask.pt")
    source = """if True:
        import sys, torch, pliant
        print(torch.export.load(sys.argv[1] + "/attend.pt2").module()(torch.ones(1, 1, 4, 4)).mean().round().item())
        print(torch.load(sys.argv[1] + "/mask.pt").shape)
    """
    assert run_python(source, str(tmp_path)).splitlines() == ["1.0", "(2, 1, 300, 300)"]


# ---- Version 1 of both formats, spelled out. These tests must pass unchanged in every release.

INPUTS = [["input", "float32", "score"], *(["input", "int64", name] for name in ("b", "h", "q", "kv"))]
PROGRAM = {  # the score times 0.5, where `kv <= limit[q]`
    "version": 1,
    "entries": [
        *INPUTS,
        *(["number", "float64", 0], ["mul", "float32", 0, 5], ["load", "int64", 0, 3], ["le", "int64", 4, 7]),
        *(["cast", "float32", 6], ["cast", "bool", 8]),
    ],
    "numbers": [0.5],
}
LIMIT = torch.tensor([0, 1, 1, 3])
PLANES = torch.tensor([[[0b01, 0b00, 0b11, 0b01]]], dtype=torch.int32)  # each row's live word, then its full word
STATE = {
    "version": 1,
    "tensors": {"planes": PLANES},
    "settings": ((4, 4), (2, 2), "BH", True, True),
    "mask_mod": (json.dumps(PROGRAM), (LIMIT,)),
    "attributes": {},
}
SETTINGS = '{"options": {"BACKEND": "REFERENCE"}, "unbuilt": "", "wants_max": false}'
X = torch.arange(16.0).view(1, 1, 4, 4).sin()


def run_program(program=PROGRAM, planes=PLANES, captures=(LIMIT,)):
    return torch.ops.pliant.attention(X, X, X, planes, [2, 2], json.dumps(program), captures, [], [], None, SETTINGS)[0]


def restore(state):
    return pickle.loads(b"cpliant.sparsity\nrestore_mask\n.")(state)


def test_version_1():
    visible = lambda b, h, q, k: k <= LIMIT[q]
    torch.testing.assert_close(run_program(), dense_attention(X, X, X, lambda s, *_: s / 2, visible)[0])
    mask = restore(STATE)
    torch.testing.assert_close(pliant.flex_attention(X, X, X, None, mask), dense_attention(X, X, X, None, visible)[0])
    assert mask.kv_num_blocks.tolist() == [[[1, 1]]] and mask.full_kv_num_blocks.tolist() == [[[0, 1]]]


def test_version_1_names_every_op():
    names = """add sub mul neg abs div pow minimum maximum floordiv mod truncdiv fmod lt le eq ne and or xor not shl shr
    where detach floor ceil round trunc exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh sigmoid erf"""
    entries = [*INPUTS, *([name, "int64", 3] for name in names.split()), ["cast", "bool", 3]]
    assert len(pliant.compiler.trace.serial.parse(json.dumps(PROGRAM | {"entries": entries}))[0]) == len(entries)


@pytest.mark.parametrize(
    "entry",
    [["input", "int64", "q); exit("], ["system", "int64", 3], ["add", "int64", 3, 9], ["add", "complex64", 3, 4], []],
    ids=str,
)
def test_a_damaged_program_is_refused(entry):
    with pytest.raises(ValueError, match="cannot read a stored mod"):
        run_program(PROGRAM | {"entries": [*INPUTS, entry, *PROGRAM["entries"][6:]]})


def test_stored_things_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="version is 99"):
        run_program(PROGRAM | {"version": 99})
    with pytest.raises(ValueError, match="version 99"):
        restore(STATE | {"version": 99})
    for captures in [], [LIMIT.int()], [LIMIT[None]], [LIMIT[:0]]:
        with pytest.raises(ValueError, match="reads capture 0"):
            run_program(captures=captures)
    with pytest.raises(ValueError, match="do not fit"):
        run_program(planes=PLANES[..., :2])
    with pytest.raises(ValueError, match="do not fit"):
        restore(STATE | {"tensors": {"planes": PLANES.long()}})
    assert restore(STATE | {"tensors": {"planes": PLANES | 0b100}})._planes.max() == 0b11
