"""Two gloo processes on loopback train a capture that is a parameter, as one process does on the whole batch."""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pliant

RANKS, LENGTH, WIDTH = 2, 24, 320


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.bias = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Parameter(torch.randn(2, 9))

    def forward(self, x, mask):
        q, k, v = self.project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        score_mod = lambda s, b, h, i, j: s + self.bias[h, (i - j).clamp(-4, 4) + 4]
        return x + pliant.flex_attention(q, k, v, score_mod, mask).transpose(1, 2).flatten(2)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x, ids):
        mask = pliant.create_block_mask(
            lambda b, h, i, j: ids[b, i] == ids[b, j], len(x), None, LENGTH, LENGTH, "cpu", 8
        )
        for block in self.blocks:
            x = block(x, mask)
        return x


def train(model, x, ids):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        model(x, ids).square().mean().backward()
        optimizer.step()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


def sharded(model, mesh):
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return model


def check_training(rank, mesh):
    torch.manual_seed(0)
    model, x, ids = Model(), torch.randn(2 * RANKS, LENGTH, WIDTH), (torch.rand(2 * RANKS, LENGTH) < 0.2).cumsum(1)
    expected = train(copy.deepcopy(model), x, ids)
    assert (expected[0] - model.blocks[0].bias).abs().max() > 2e-4
    ways = {
        "DDP": DistributedDataParallel,
        # Dynamo splits its graph at each bucket, and a block fills one.
        "compiled DDP": lambda m: torch.compile(DistributedDataParallel(m, bucket_cap_mb=1), backend="aot_eager"),
        "FSDP2": lambda m: sharded(m, mesh),
    }
    for name, wrap in ways.items():
        got = train(wrap(copy.deepcopy(model)), x.chunk(RANKS)[rank], ids.chunk(RANKS)[rank])
        torch.testing.assert_close(got, expected, msg=lambda text, name=name: f"{name}: {text}")


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    check_training(rank, mesh)
    dist.destroy_process_group()


def test_ddp_and_fsdp(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), RANKS)
