"""The host compiler, its cache, and the threads that the CPU kernels run on."""

import ctypes
import multiprocessing
import os
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import assert_accurate, dense_attention
from torch.utils.data import DataLoader

import pliant
from pliant.errors import BackendError, FallbackWarning, ToolchainError
from pliant.runtime import host, threads

causal = lambda b, h, q, k: q >= k


def attend_causally(x):
    mask = pliant.create_block_mask(causal, None, None, x.shape[2], x.shape[2], "cpu", 32)
    return pliant.flex_attention(x, x, x, block_mask=mask)


def assert_right(out, x):
    exact = dense_attention(*[x.double()] * 3, visible=causal)[0]
    assert_accurate("out", out, exact, exact, x.dtype)


def load_worker(body):
    text = (
        f'#include "queue.hpp"\nstruct Job {{ Queue queue; long* words; }};\nextern "C" void work(Job& job) {{{body}}}'
    )
    return host.load(
        host.Source("work.cpp", {"work.cpp": text, "queue.hpp": threads.QUEUE_HEADER.read_text()}), "work"
    )[0]


def pointer_to(words):
    return bytes(ctypes.c_void_p(words.data_ptr()))


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "'unclosed"])
def test_without_a_compiler_it_warns_once_and_is_right(monkeypatch, command):
    monkeypatch.setenv("CXX", command)
    x = torch.randn(1, 2, 70, 8)
    with warnings.catch_warnings(record=True, category=FallbackWarning, action="always") as said:
        outputs = [attend_causally(x) for _ in range(2)]
    said = [x for x in said if x.category is FallbackWarning]
    assert len(said) == 1 and "Install g++ or clang++" in str(said[0].message)
    assert_right(outputs[1], x)
    with pytest.raises(BackendError, match="no working C"):
        pliant.flex_attention(x, x, x, kernel_options={"BACKEND": "CPU"})


def test_a_failed_build_shows_the_compilers_message():
    with pytest.raises(ToolchainError, match="undeclared_name"):
        load_worker("undeclared_name();")


def test_a_binary_is_cached_for_its_processor_alone(monkeypatch, tmp_path):
    """The command says only "native". Another processor shows in the macros, as it would on a shared home folder."""
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path / "a cache"))
    source, here = host.Source("empty.cpp", {"empty.cpp": ""}), host.compiler()
    assert re.search(r"__SSE2__|__ARM_NEON", here.macros)
    for compiler, entries in (here, 1), (here, 1), (here._replace(macros=here.macros + "#define __AVX10_2__ 1\n"), 2):
        host.library_for(source, compiler)
        assert len(list((tmp_path / "a cache").iterdir())) == entries


def test_the_team_has_the_size_asked_for_and_draws_each_task_once():
    worker = load_worker("""
        __atomic_fetch_add(job.words, 1, __ATOMIC_RELAXED);
        for (long long task; job.queue.draw(task);) ++job.words[1 + task];""")
    for team in 1, 3:
        words = torch.zeros(101, dtype=torch.int64)
        threads.run(worker, 100, pointer_to(words), team)
        assert words.tolist() == [team, *[1] * 100]


def test_tasks_that_no_thread_could_take_raise():
    with pytest.raises(MemoryError):
        threads.run(load_worker(""), 2, b"", 2)


@pytest.mark.parametrize("team", [1, 2])
def test_python_runs_while_a_kernel_does(team):
    """The worker waits, for a bounded time, for an answer that only Python can give."""
    worker = load_worker("""
        volatile long* words = job.words;
        words[0] = 1;
        for (long patience = 1L << 35; !words[1] && patience; --patience) {}
        for (long long task; job.queue.draw(task);) words[2] = words[1];""")
    words = torch.zeros(3, dtype=torch.int64)
    kernel = threading.Thread(target=threads.run, args=(worker, 2, pointer_to(words), team))
    kernel.start()
    while kernel.is_alive() and not words[0]:
        pass
    words[1] = 1
    kernel.join()
    assert words[2] == 1


def test_it_borrows_pytorchs_threads_and_starts_none(three_threads):
    torch.ones(2**20).exp()
    before = set(os.listdir("/proc/self/task"))
    attend_causally(torch.randn(1, 2, 300, 8))
    assert set(os.listdir("/proc/self/task")) <= before


def test_several_python_threads(three_threads):
    inputs = [torch.randn(1, 2, 200 + 10 * n, 16) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for x, out in zip(inputs, pool.map(attend_causally, inputs), strict=True):
            assert_right(out, x)


def test_a_fork_after_the_team_has_run(three_threads):
    x = torch.randn(1, 2, 300, 8)
    expected = attend_causally(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not attend_causally(x).equal(expected)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_masks_built_in_dataloader_workers(three_threads):
    def collate(lengths):
        ids = torch.repeat_interleave(torch.tensor(lengths))
        rule = lambda b, h, q, k: ids[q] == ids[k]
        return ids, pliant.create_block_mask(rule, None, None, len(ids), len(ids), "cpu", 16).to_dense()

    attend_causally(torch.randn(1, 2, 300, 8))
    lengths = [40, 9, 15, 3, 100, 25, 64, 31, 1]
    batches = list(
        DataLoader(lengths, 3, collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=60)
    )
    assert len(batches) == 3
    for ids, blocks in batches:
        same = (ids[:, None] == ids).view(len(ids) // 16, 16, -1, 16)
        assert torch.equal(blocks[0, 0].bool(), same.any(3).any(1))
