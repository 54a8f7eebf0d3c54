"""Gloo processes on loopback attend with DTensors, and hand masks to PyTorch's own parallel code."""

import os

import pytest
import torch
import torch.distributed as dist
from conftest import ALL_DTYPES, Backend
from oracle import assert_accurate, dense_attention, dropout_pattern
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.experimental._attention import _context_parallel_shard
from variations import drawn, indexed

import pliant

CPU, LENGTH = Backend("CPU", "cpu", ALL_DTYPES), 12
BATCH, HEADS, WHOLE = Shard(0), Shard(1), Replicate()


def reach(b, h, q, k):
    return (k <= q + b) & (q - k < 3 + 2 * h)


def score_mod_with(table):
    return lambda s, b, h, q, k: s * (1 + b) + table[h, k]


def model(q, k, v, table, sinks, mask, dropout_p):
    options = {"enable_gqa": True, "return_lse": True, "sinks": sinks, "dropout_p": dropout_p}
    return pliant.flex_attention(q, k, v, score_mod_with(table), mask, **options)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_call(mesh, query, shape=(2, 4), kv=None, keys=None, others=None, attend=model, lists=False, dropout_p=0.0):
    """`query`, `keys` and `others` are placements. `shape` and `kv` are the batch sizes and heads."""
    torch.manual_seed(0)
    sizes = (*shape, LENGTH, 8), (*(kv or shape), LENGTH, 8), (*(kv or shape), LENGTH, 4), (shape[1], LENGTH), shape[1:]
    tensors = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    mask = pliant.create_block_mask(reach, *shape, LENGTH, LENGTH, "cpu", 2)
    mask = mask._adjust(LENGTH, LENGTH) if lists else mask
    placements = query, keys or query, keys or query, others, others
    leaves = [
        (distribute_tensor(x.detach(), mesh, placed) if placed else x.detach()).requires_grad_()
        for x, placed in zip(tensors, placements, strict=True)
    ]
    factors = dropout_pattern(CPU, dropout_p, *shape, LENGTH, LENGTH).double() / (1 - dropout_p)
    got = attend(*leaves, mask, dropout_p)
    assert [x.placements for x in got] == [tuple(query)] * 2
    exact = dense_attention(*tensors[:3], score_mod_with(tensors[3]), reach, None, tensors[4], factors)[:2]

    def with_gradients(outputs, inputs):
        outputs = [whole(x) for x in outputs]
        return *outputs, *map(whole, torch.autograd.grad(sum(x.sin().sum() for x in outputs), inputs))

    names = "out", "lse", "dq", "dk", "dv", "dtable", "dsinks"
    for name, x, y in zip(names, with_gradients(got, leaves), with_gradients(exact, tensors), strict=True):
        assert_accurate(name, x, y, y, torch.float64)


def check_placements(mesh):
    for query in [BATCH], [HEADS], [WHOLE]:
        check_call(mesh, query)
        check_call(mesh, query, (3, 5), others=[Shard(0)], lists=True, dropout_p=0.25)
        check_call(mesh, query, (1, 1), others=[WHOLE])  # one rank has nothing
        for kv in (1, 2), (2, 3), (2, 1):
            check_call(mesh, query, (2, 6), kv)
        check_call(mesh, query, keys=[Shard(2)])


def check_index_masks(mesh):
    for query, kv_heads, lists in ([BATCH], 2, 1), ([HEADS], 2, 2), ([HEADS], 3, 3), ([HEADS], 3, 6), ([HEADS], 1, 6):
        torch.manual_seed(0)
        inputs = CPU.inputs(2, 6, LENGTH, width=8, kv_heads=kv_heads, dtype=torch.float64)
        mask = indexed(drawn((2, lists, LENGTH, 5), LENGTH, "cpu"), LENGTH, 6, 1, reach)
        shards = [distribute_tensor(x, mesh, query) for x in inputs]
        got = pliant.flex_attention(*shards, None, mask["block_mask"], enable_gqa=True)
        torch.testing.assert_close(whole(got), dense_attention(*inputs, None, mask["visible"])[0])


def check_compiled(mesh):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    check_call(mesh, [HEADS], (2, 6), (2, 3), others=[Shard(0)], attend=compiled)
    check_call(mesh, [BATCH], (3, 2), attend=compiled)


def check_errors(mesh):
    x = torch.zeros(1, 2, LENGTH, 4)
    split = distribute_tensor(x, mesh, [HEADS])
    by_head = pliant.create_block_mask(lambda b, h, q, k: q >= k + h, None, None, LENGTH, LENGTH, "cpu")
    with pytest.raises(ValueError, match="Pass H=the global size"):
        pliant.flex_attention(split, split, split, block_mask=by_head)
    with pytest.raises(NotImplementedError, match="ContextParallel"):
        pliant.flex_attention(*[distribute_tensor(x, mesh, [Shard(2)])] * 3)
    with pytest.raises(NotImplementedError, match=r"cannot compile `\.cumsum`"):
        pliant.flex_attention(split, split, split, lambda s, *_: s.cumsum(0))
    for arguments in (split, x, x), (x, x, split), (x, x, x, lambda s, b, h, q, k: s + split[0, h, k, 0]):
        with pytest.raises(TypeError, match="all DTensors"):
            pliant.flex_attention(*arguments)
    with pytest.raises(TypeError, match="all DTensors"):
        pliant.explain(split, split, split)


def check_masks_in_pytorchs_code(mesh):
    torch.manual_seed(0)
    x, ids = torch.randn(1, 2, 256, 4, dtype=torch.float64), torch.arange(256.0) // 50
    mask_mod = lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k)
    mask, exact = pliant.create_block_mask(mask_mod, 1, 1, 256, 256, "cpu"), dense_attention(x, x, x, None, mask_mod)[0]
    attend = local_map(lambda x, mask: pliant.flex_attention(x, x, x, None, mask), [HEADS], ([HEADS], None))
    torch.testing.assert_close(attend(distribute_tensor(x, mesh, [HEADS]), mask).full_tensor(), exact)
    with torch.compiler.set_stance("force_eager"):  # it compiles PyTorch's create_block_mask, which takes long
        query, local_mask = _context_parallel_shard(mesh, [x, mask], [2, 2])
    torch.testing.assert_close(pliant.flex_attention(query, x, x, None, local_mask), exact.chunk(2, 2)[dist.get_rank()])


def check_two_dimensions(mesh):
    check_call(mesh, [BATCH, HEADS], (3, 6), (1, 2), others=[WHOLE, Shard(0)])
    check_call(mesh, [HEADS, HEADS], (1, 6), (1, 2))
    check_call(mesh, [WHOLE, HEADS], dropout_p=0.25)


def worker(rank, folder, shape, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2 ** len(shape))
    mesh = init_device_mesh("cpu", shape)
    for check in checks:
        check(mesh)
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    checks = check_placements, check_index_masks, check_errors, check_masks_in_pytorchs_code, check_compiled
    torch.multiprocessing.spawn(worker, (tmp_path, (2,), checks), 2)


def test_a_mesh_of_two_dimensions(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path, (2, 2), [check_two_dimensions]), 4)
