"""Gloo processes on loopback shard a sequence, and each holds its shard of the results to the dense oracle."""

import contextlib
import copy
import datetime
import os
import subprocess
import sys
import time
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from conftest import NEEDS_GPU
from oracle import assert_accurate, dense_attention, grid, outputs_and_gradients, same_draws
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pliant
from pliant.backends import plans
from pliant.distributed import ContextParallel, context_parallel, dealing
from pliant.distributed.assignment import NEVER, assign
from pliant.errors import FallbackWarning, LengthMismatchError
from pliant.torch_ops.masks import read_mask

SECONDS = 300  # for all that a group of processes does
REFERENCE = {"BACKEND": "REFERENCE"}  # for most cases, since it compiles nothing
BOTH = pliant.AuxRequest(lse=True, max_scores=True)
ROOT = Path(__file__).parents[1]


def causal(b, h, i, j):
    return i >= j


def documents(*rows, device="cpu"):
    ids = torch.stack([torch.repeat_interleave(torch.tensor(lengths)) for lengths in rows]).to(device)
    return lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])


def relative_and_by_key(s, b, h, i, j, by_distance, by_key):
    return s + by_distance[h, (i - j).clamp(-20, 20) + 20] + by_key.tanh()[j]


def torch_mask(mask_mod, q_len, kv_len=None, block_size=8, slices=(1, 1)):
    return torch_flex.create_block_mask(mask_mod, *slices, q_len, kv_len or q_len, "cpu", block_size)


def randn(*shapes, dtype=torch.float64, device="cpu"):
    return [torch.randn(shape, dtype=torch.float64).to(device, dtype) for shape in shapes]


def compare(mask, tensors, score_mod=None, *, options=REFERENCE, visible=None, scale=None, has_sinks=False, **dropout):
    """`tensors` are the whole query, key and value, and then the trained tables that `score_mod` takes.

    The last of them may be the sinks. `dropout` is `dropout_p`, and the pattern `kept` that the next call will draw.
    """
    parallel, (q, _, v, *tables) = ContextParallel(mask), tensors
    bound = lambda tables: score_mod and (lambda *position: score_mod(*position, *tables[: len(tables) - has_sinks]))
    sinks_in = lambda tables: tables[-1] if has_sinks else None
    rate = dropout.get("dropout_p", 0.0)
    factors = dropout["kept"] / (1 - rate) if rate else None
    shards = lambda tensors: [parallel.shard(x, 2) for x in tensors]

    def ours(q, k, v, *tables):
        settings = {"scale": scale, "enable_gqa": True, "kernel_options": options, "return_aux": BOTH}
        out, aux = parallel.flex_attention(q, k, v, bound(tables), **settings, dropout_p=rate, sinks=sinks_in(tables))
        maxima.append(aux.max_scores)
        return out, aux.lse

    def dense(q, k, v, *tables):
        seen = visible or mask.mask_mod
        out, lse, max_scores = dense_attention(q, k, v, bound(tables), seen, scale, sinks_in(tables), factors)
        maxima.append(parallel.shard(max_scores.detach(), 2))
        return out, lse

    def expected(tensors):
        results = outputs_and_gradients(dense, tensors, [seeds])[0]
        return [*shards(results[:5]), *results[5:], maxima.pop()]

    with same_draws("cpu"):
        maxima, seeds = [], randn((*q.shape[:3], v.shape[3]), q.shape[:3], dtype=q.dtype, device=q.device)
    got = [*outputs_and_gradients(ours, [*shards(tensors[:3]), *tables], [shards(seeds)])[0], maxima.pop()]
    for gradient in got[5:-1]:
        dist.all_reduce(gradient)
    assert [x.dtype for x in (got[0], *got[2:-1])] == [x.dtype for x in (q, *tensors)]
    names = ["out", "lse", "dq", "dk", "dv", *(f"grad of capture {i}" for i in range(len(tables))), "max_scores"]
    for results in zip(names, got, expected([x.double() for x in tensors]), expected(tensors), strict=True):
        assert_accurate(*results, q.dtype)


# ---- What each rank runs


def check_kernels(device="cpu", dtype=torch.float32, backend="CPU", block=16):
    """Two batch entries packed differently, a ragged last block, grouped heads and two trained tables."""
    length = 25 * block + 5
    packings = [15 * block + 3, 7, 10 * block - 5], [block - 1, 21 * block, 3 * block + 6]
    mask = pliant.create_block_mask(documents(*packings, device=device), 2, None, length, length, device, block)
    tensors = randn((2, 4, length, 64), (2, 2, length, 64), (2, 2, length, 64), dtype=dtype, device=device)
    tables = randn((4, 41), (length,), dtype=torch.float32, device=device)
    compare(mask, tensors + tables, relative_and_by_key, options={"BACKEND": backend})


def check_gpu_kernels():
    check_kernels("cuda", torch.bfloat16, "AUTO", 128)


def check_masks():
    cases = [
        (causal, 203, 203, 8),
        (lambda b, h, i, j: i >= 0, 64, 64, 8),
        (lambda b, h, i, j: (i - j).abs() < 5 + 20 * h + b, 150, 150, (4, 6)),
        (lambda b, h, i, j: (i % 3 > 0) & (j > i + 40), 131, 131, 8),  # many rows see nothing
        (lambda b, h, i, j: i < 0, 40, 40, 8),
        (causal, 11, 11, 8),  # some ranks have no tokens
        (causal, 1, 1, 128),
        (lambda b, h, i, j: i + 60 >= j, 45, 105, 8),
        (lambda b, h, i, j: i >= 9 * j, 90, 7, 8),  # some ranks have no keys
    ]
    for mask_mod, q_len, kv_len, block_size in cases:
        tensors = randn((2, 2, q_len, 8), (1, 1, kv_len, 8), (1, 1, kv_len, 5), (2, 41), (kv_len,))
        compare(torch_mask(mask_mod, q_len, kv_len, block_size, (2, 2)), tensors, relative_and_by_key, scale=0.5)


def check_without_softmax():
    parallel, tensors = ContextParallel(torch_mask(causal, 75)), randn(*[(1, 2, 75, 8)] * 3)
    score_mod, seeds = lambda s, b, h, i, j: s * 0.9 ** (i - j), randn((1, 2, 75, 8))
    ours = lambda *x: [parallel.flex_attention(*x, score_mod, kernel_options=REFERENCE, softmax=False)] * 2
    dense = lambda *x: [dense_attention(*x, score_mod, causal, softmax=False)[0]] * 2
    shards = lambda tensors: [parallel.shard(x, 2) for x in tensors]
    (got,) = outputs_and_gradients(ours, shards(tensors), [(*shards(seeds), None)])
    torch.testing.assert_close(list(got), shards(outputs_and_gradients(dense, tensors, [(*seeds, None)])[0]))
    with pytest.raises(NotImplementedError, match="index mask"):
        ContextParallel(pliant.create_index_mask(torch.zeros(1, 1, 8, 1, dtype=torch.int64), 8))


def check_half_precision():
    compare(torch_mask(causal, 256), randn(*[(1, 2, 256, 16)] * 3, dtype=torch.bfloat16))


def check_hand_made_lists():
    """The lists decide, and not the mod, wherever a block is absent or full."""
    rows = torch.arange(12, dtype=torch.int32).view(1, 1, -1, 1)
    ones = torch.ones(1, 1, 12, dtype=torch.int32)
    mask = pliant.BlockMask.from_kv_blocks(ones, rows, ones, (rows + 5) % 12, 4, causal, (48, 48))
    visible = lambda b, h, i, j: ((i // 4 == j // 4) & (i >= j)) | ((i // 4 + 5) % 12 == j // 4)
    compare(mask, randn(*[(1, 2, 48, 8)] * 3), visible=visible)


def check_uncompiled_mod():
    score_mod = lambda s, b, h, i, j, table: s + torch.polygamma(2, 2 + (s * table[h, j]).square())
    with pytest.warns(FallbackWarning, match="polygamma"):
        compare(torch_mask(causal, 70), randn(*[(1, 2, 70, 8)] * 3, (2, 70)), score_mod, options=None)
    parallel = ContextParallel(torch_mask(lambda b, h, i, j: (i < 8) & (j > 20), 32))  # one rank has all the work
    x = parallel.shard(torch.randn(1, 1, 32, 4), 2).requires_grad_()
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        parallel.flex_attention(x, x, x, lambda s, b, h, i, j: torch.polygamma(2, 2 + s * s)).sum().backward()
    positions = parallel.shard(torch.arange(32), 0)
    assert torch.equal(x.grad[0, 0].any(1), (positions < 8) | (positions > 20))


def check_sinks():
    """Each counts once, on rows that see nothing and on ranks that have no tokens too."""
    for mask_mod, length in (lambda b, h, i, j: (i % 5 > 0) & (i >= j), 90), (causal, 11):
        tensors = randn(*[(2, 3, length, 8)] * 3, (3,))
        tensors[3][0] = -torch.inf
        compare(torch_mask(mask_mod, length), tensors, has_sinks=True)


def check_dropout():
    """With one-hot values the output is the weights, which shows the pattern. All the ranks have one seed."""
    mask, (q, k, v, sinks) = torch_mask(lambda b, h, i, j: i >= 0, 128), randn(*[(1, 2, 128, 8)] * 3, (2,))
    parallel, one_hot = ContextParallel(mask), torch.eye(128, dtype=torch.float64).expand(1, 2, -1, -1)
    for score_mod in None, lambda s, *_: torch.polygamma(2, 2 + s * s):
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            with same_draws("cpu"):
                weights = parallel.flex_attention(*(parallel.shard(x, 2) for x in (q, k, one_hot)), dropout_p=0.5)
            kept = parallel.unshard(weights, 2) != 0
            compare(mask, [q, k, v, sinks], score_mod, has_sinks=True, dropout_p=0.5, kept=kept)
        assert abs(kept.double().mean() - 0.5) < 0.02
        squares = kept.view(2, 16, 8, 16, 8).transpose(2, 3).reshape(-1, 64)
        assert len(squares.unique(dim=0)) == len(squares), "some rank or stage repeats another's pattern"


def check_manners():
    parallel = ContextParallel(torch_mask(causal, 64))
    x = parallel.shard(torch.randn(2, 64, 2, 8), 1).transpose(1, 2).requires_grad_()
    with torch.autocast("cpu"):
        out = parallel.flex_attention(x, x, x, kernel_options=REFERENCE)
    assert (out.dtype, out.stride()) == (torch.bfloat16, x.stride())
    empty = parallel.flex_attention(x[:0], x[:0], x[:0])
    empty.sum().backward()
    assert empty.shape == x[:0].shape
    assert not x.grad.any()


def check_shards():
    parallel, whole = ContextParallel(torch_mask(documents([150, 20, 33]), 203)), torch.randn(3, 203)
    local = parallel.shard(whole, -1).requires_grad_()
    assert abs(local.shape[1] - 203 / dist.get_world_size()) < 16
    assert (parallel.shard(torch.arange(203), 0).diff() > 0).all()
    gathered = parallel.unshard(local, -1)
    assert torch.equal(gathered, whole)
    gathered.backward(whole)
    torch.testing.assert_close(local.grad, dist.get_world_size() * local.detach())


@contextlib.contextmanager
def watching():
    """Notes each transfer and kernel in order, the tokens that come from other ranks, and the most held at once."""
    seen, alive = mock.Mock(events="", fetched=0, most=0), weakref.WeakSet()
    all_to_all, forward, backward = dist.all_to_all_single, plans.forward, plans.backward

    def note(event, result):
        seen.events += event
        return result

    def transfer(received, sent, counts, *arguments, **options):
        alive.add(received.untyped_storage())
        seen.most = max(seen.most, sum(x.nbytes() for x in alive) / (received.stride(0) * received.itemsize))
        seen.fetched += sum(counts) - counts[dist.get_rank()]
        work = note("s", [all_to_all(received, sent, counts, *arguments, **options)])
        return type("Work", (), {"wait": staticmethod(lambda: note("w", work.pop().wait()))})

    with (
        mock.patch.object(dist, "all_to_all_single", transfer),
        mock.patch.object(plans, "forward", lambda *arguments: note("K", forward(*arguments))),
        mock.patch.object(plans, "backward", lambda *arguments: note("K", backward(*arguments))),
    ):
        yield seen


def check_transfers():
    """Only the blocks that a rank's queries see are fetched, each once."""
    mask_mod = documents([300, 12, 40, 100, 60])
    parallel = ContextParallel(torch_mask(mask_mod, 512))
    mine, x = parallel.shard(torch.arange(512), 0), parallel.shard(torch.randn(1, 1, 512, 4), 2)
    with watching() as seen:
        parallel.flex_attention(x, x, x, kernel_options=REFERENCE)
    needed = mask_mod(*grid(1, 1, 512, 512, "cpu"))[0, 0, mine].any(0).view(-1, 8).any(1)
    needed[mine // 8] = False
    assert seen.fetched == 8 * needed.sum() < 512 - len(mine)


def check_overlap_and_memory():
    """Where every query sees every key, a transfer is under way during each kernel, and little is held."""
    parallel = ContextParallel(torch_mask(lambda b, h, i, j: i >= 0, 512))
    x, saved = parallel.shard(torch.randn(1, 1, 512, 4), 2).requires_grad_(), []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with watching() as forward, keep:
        out = parallel.flex_attention(x, x, x, kernel_options=REFERENCE)
    with watching() as backward:
        out.sum().backward()
    stages = forward.events.count("K")
    assert stages > 4
    assert forward.events == "s" + "swK" * (stages - 1) + "wK"
    assert backward.events == "sswKs" + "swKsw" * (stages - 2) + "wKsww"
    assert forward.most < 512 * 2 / 3
    assert sum(saved) < 5 * x.numel()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.bias = torch.nn.Linear(8, 24), torch.nn.Parameter(torch.randn(2, 9))

    def forward(self, x, attend):
        q, k, v = self.project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + attend(q, k, v, self.score_mod).transpose(1, 2).flatten(2)

    def score_mod(self, s, b, h, i, j):
        return s + self.bias[h, (i - j).clamp(-4, 4) + 4]


def check_training():
    """Sequences are split over one dimension of a mesh, and the batch over the other. DDP averages over both."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "cp"))
    layer, (x,) = Layer().double(), randn((mesh["dp"].size(), 96, 8))
    loss = layer(x, lambda *arguments: dense_attention(*arguments, causal)[0]).square().mean()
    expected = torch.autograd.grad(loss, list(layer.parameters()))
    with pytest.raises(ValueError, match="2 dimensions"):
        ContextParallel(torch_mask(causal, 96), mesh)
    with torch.inference_mode():
        parallel = ContextParallel(torch_mask(causal, 96), mesh["cp"])
    attend = lambda *arguments: parallel.flex_attention(*arguments, kernel_options=REFERENCE)
    ways = {
        "eager": attend,
        "checkpointed": lambda *arguments: checkpoint(attend, *arguments, use_reentrant=False),
        "compiled": torch.compile(lambda q, k, v, mod: attend(q * 2, k / 2, v, mod) + 0, backend="aot_eager"),
    }
    for name, way in ways.items():
        model = DistributedDataParallel(copy.deepcopy(layer))
        model(parallel.shard(x[mesh["dp"].get_local_rank(), None], 1), way).square().mean().backward()
        got = tuple(parameter.grad for parameter in model.parameters())
        torch.testing.assert_close(got, expected, msg=lambda text, name=name: f"{name}: {text}")


def check_disagreements():
    """Rank 1 alone goes wrong. All raise, and can carry on afterwards."""
    is_odd, mask = dist.get_rank() == 1, torch_mask(causal, 64)
    parallel = ContextParallel(mask)
    x = parallel.shard(torch.randn(1, 2, 64, 8), 2)
    attend = lambda x, *mod, parallel=parallel: parallel.flex_attention(x, x, x, *mod, kernel_options=REFERENCE)

    def all_raise(function, usual, odd, match, error=None):
        """`error` is what rank 1 raises by itself, if it can tell."""
        with pytest.raises(ValueError if error is None else error if is_odd else RuntimeError, match=match):
            function(odd if is_odd else usual)

    all_raise(ContextParallel, mask, torch_mask(causal, 72), r"mask's shape: \(1, 1, 64, 64\) on rank 0, .* on rank 1")
    all_raise(ContextParallel, mask, torch_mask(causal, 64, block_size=16), "block size")
    all_raise(ContextParallel, mask, torch_mask(lambda b, h, i, j: i <= j, 64), "mask's blocks")
    all_raise(ContextParallel, mask, None, "must be a BlockMask", TypeError)
    all_raise(attend, x, x[:, :1], "disagree on the query's batch size, heads")
    all_raise(attend, x, x[..., :4], "head size")
    all_raise(attend, x, x.double(), "dtype")
    all_raise(attend, x, x.detach().requires_grad_(), "need a gradient")
    all_raise(attend, x, x[:, :, 1:], "with `shard`", LengthMismatchError)
    all_raise(attend, x, x[0], "4 dimensions", ValueError)
    all_raise(lambda x: parallel.unshard(x, 2), x, x[:, :1], "disagree on shape")
    other = ContextParallel(torch_mask(lambda b, h, i, j: i >= 0, 64))
    all_raise(lambda chosen: attend(x, parallel=chosen), parallel, other, "mask's blocks")
    reading = lambda table: attend(x, lambda s, b, h, i, j: s + table[j])
    all_raise(reading, torch.zeros(64), torch.zeros(1), "out of range", IndexError)  # found between two transfers
    with pytest.raises(ValueError, match="batch size and heads"):
        attend(x, parallel=ContextParallel(torch_mask(causal, 64, slices=(3, 1))))
    with pytest.raises(LengthMismatchError, match="not one of the mask's lengths"):
        parallel.shard(x, 1)
    compare(mask, randn(*[(1, 2, 64, 8)] * 3))


class OutOfMemory(TorchDispatchMode):
    """After `spared` allocations of floats, every one fails."""

    def __init__(self, spared):
        super().__init__()
        self.spared = spared

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and op._schema.returns[0].alias_info is None
        if is_new and result.is_floating_point():
            self.spared -= 1
            if self.spared < 0:
                raise torch.OutOfMemoryError("no memory is left")
        return result


def check_failed_allocations():
    """Rank 1 runs out of memory at each of a call's first allocations in turn. All raise, and can carry on."""
    is_odd, mask = dist.get_rank() == 1, torch_mask(causal, 128)
    parallel = ContextParallel(mask)
    x = parallel.shard(torch.randn(1, 2, 128, 8), 2)
    attend = lambda *mod: parallel.flex_attention(x, x, x, *mod, kernel_options=REFERENCE, dropout_p=0.5)
    calls = attend, lambda: attend(lambda s, *_: torch.special.zeta(2 + s * s, 2)), lambda: parallel.unshard(x, 2)
    for call in calls:
        for spared in range(30):
            shortage, error = OutOfMemory(spared if is_odd else 10**9), None
            try:
                with shortage, warnings.catch_warnings(action="ignore", category=FallbackWarning):
                    call()
            except RuntimeError as raised:
                error = raised
            has_failed = torch.tensor(int(shortage.spared < 0))
            dist.all_reduce(has_failed)
            assert ("no memory is left" in str(error)) if has_failed else (spared > 0 and error is None)
    torch.manual_seed(0)  # the ranks have drawn different numbers of seeds
    compare(mask, randn(*[(1, 2, 128, 8)] * 3))


def check_the_masks_device_is_current():
    """NCCL gathers objects on the current device. With one device or none, only the order of events can show it."""
    events, gather = [], dist.all_gather_object

    @contextlib.contextmanager
    def on_device(device):
        events.append(device)
        yield
        events.append("restored")

    with (
        mock.patch.object(context_parallel, "on_device", on_device),
        mock.patch.object(dist, "all_gather_object", lambda *arguments: events.append("gather") or gather(*arguments)),
    ):
        ContextParallel(torch_mask(causal, 64))
    assert events == [torch.device("cpu"), "gather", "restored"]


def worker(rank, ranks, folder, backend, checks):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", FallbackWarning)
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    for check in checks:
        torch.manual_seed(0)
        check()
    dist.destroy_process_group()


def run_ranks(ranks, folder, *checks, backend="gloo"):
    """Starting the processes costs more than most checks, so one group runs many."""
    context = torch.multiprocessing.spawn(worker, (ranks, folder, backend, checks), ranks, join=False)
    deadline = time.monotonic() + SECONDS
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in context.processes:
            process.kill()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_match_one_process(ranks, tmp_path):
    results = check_masks, check_half_precision, check_hand_made_lists, check_uncompiled_mod, check_kernels
    conduct = check_shards, check_transfers, check_overlap_and_memory, check_training, check_disagreements
    run_ranks(ranks, tmp_path, *results, check_without_softmax, check_sinks, check_dropout, check_manners, *conduct)


def test_ranks_fail_together(tmp_path):
    run_ranks(3, tmp_path, check_failed_allocations, check_the_masks_device_is_current)


@pytest.mark.parametrize(
    ("backend", "ranks"), [pytest.param("gloo", 2, marks=NEEDS_GPU), pytest.param("nccl", 1, marks=NEEDS_GPU)]
)
def test_ranks_on_one_gpu(backend, ranks, tmp_path):
    run_ranks(ranks, tmp_path, check_gpu_kernels, backend=backend)


def test_the_example_checks_itself(tmp_path):
    """The ranks meet through a file, because torchrun's own store listens on every interface."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    command = [
        sys.executable,
        ROOT / "examples/context_parallel.py",
        "--device=cpu",
        f"--init-method=file://{tmp_path}/s",
    ]
    ranks = [subprocess.Popen(command, env=environment | {"RANK": rank, "OMP_NUM_THREADS": "1"}) for rank in "01"]
    try:
        assert [process.wait(SECONDS) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ContextParallel(torch_mask(causal, 16))


# ---- The planner


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("blocks", [0, 1, 5, 64, 1001])
def test_every_rank_is_dealt_as_many_blocks(blocks, ranks):
    owners = dealing.by_work((torch.rand(blocks) ** 8 * 1000).long(), ranks)
    assert set(owners.bincount(minlength=ranks).tolist()) <= {blocks // ranks, -(-blocks // ranks)}
    assert owners[-1:].tolist() == [ranks - 1][:blocks]


def test_even_work_is_left_contiguous():
    assert torch.equal(dealing.by_work(torch.full((64,), 5), 4), torch.arange(64) // 16)


def test_a_million_tokens_are_balanced():
    lengths = (4096 * (1.5 * torch.randn(400)).exp()).long().clamp(1, 2**18)
    ids = torch.searchsorted(lengths.cumsum(0), torch.arange(2**20), right=True)
    mask = pliant.create_block_mask(lambda b, h, i, j: (i >= j) & (ids[i] == ids[j]), 1, 1, 2**20, 2**20, "cpu")
    rows = torch.arange(2**13)
    first = torch.searchsorted(ids, ids[::128].contiguous()) // 128  # a query block sees from there up to itself
    for ranks in 8, 64:
        assignment = assign(read_mask(mask)[0], ranks)
        loads = torch.zeros(ranks).index_add_(0, assignment.query_owners, rows - first + 1.0)
        assert loads.max() <= 1.05 * loads.mean()
        assert assignment.work.sum(1).tolist() == loads.tolist()
        edges = torch.zeros(ranks, 2**13 + 1)
        edges.index_put_((assignment.query_owners, first), torch.tensor(1.0), accumulate=True)
        edges.index_put_((assignment.query_owners, rows + 1), torch.tensor(-1.0), accumulate=True)
        needed = edges.cumsum(1)[:, :-1] > 0
        assert torch.equal(assignment.stages != NEVER, needed)
        moved, all_gather = needed.sum() - 2**13, (ranks - 1) * 2**13  # a block's owner always needs it
        assert moved < all_gather / 4
