"""`python -m pliant`."""

import argparse
import importlib
import platform
import re
import sys
from collections.abc import Iterator, Sequence

import torch

from .attention import check_call
from .backends.dispatch import candidates
from .errors import ToolchainError
from .runtime import cache, cuda, host, nvrtc

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_COMPILERS = {"cpu": "C++", "hopper": "NVRTC", "triton": "Triton"}  # by back end


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m pliant", description="Looks at pliant's set-up on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices, the compilers and the usable back ends")
    cache_parser = commands.add_parser("cache", help="show or clear the kernel cache")
    cache_parser.add_argument("action", choices=["show", "clear"], nargs="?", default="show")
    chosen = parser.parse_args(arguments)
    try:
        for line in _info() if chosen.command == "info" else _cache(chosen.action):
            print(line)
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")


def _cache(action: str) -> Iterator[str]:
    entries = cache.entries()
    amount = f"{len(entries)} entries, {sum(path.stat().st_size for path in entries) / 2**20:.1f} MiB"
    if action == "clear":
        for path in entries:
            path.unlink(missing_ok=True)
    yield f"{cache.folder()}: {'removed ' if action == 'clear' else ''}{amount}"


def _info() -> Iterator[str]:
    yield f"Python {platform.python_version()}, torch {torch.__version__}, {platform.system()} {platform.machine()}"
    missing = set()
    for name, probe in {"C++": _cxx, "NVRTC": _nvrtc, "Triton": _triton}.items():
        try:
            yield f"{name}: {probe()}"
        except (ToolchainError, ImportError) as error:
            missing.add(name)
            yield f"{name}: missing: {error}"
    for device, description in _devices():
        yield f"\n{device}: {description}"
        yield from (f"  {_backends(device, dtype, missing)}" for dtype in _DTYPES)
    if not torch.accelerator.is_available():
        yield "\nPyTorch sees no GPU."


def _cxx() -> str:
    command, macros = host.compiler()
    return " ".join([*command, *re.findall(r'__VERSION__ "(.*)"', macros)])


def _nvrtc() -> str:
    cuda.driver()
    return ".".join(map(str, nvrtc._library()[1]))


def _triton() -> str:
    return importlib.import_module("triton").__version__


def _devices() -> Iterator[tuple[torch.device, str]]:
    yield torch.device("cpu"), f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for kind in "cuda", "xpu":
        module = torch.get_device_module(kind)
        for index in range(module.device_count()):
            yield torch.device(kind, index), module.get_device_name(index)


def _backends(device: torch.device, dtype: torch.dtype, missing: set[str]) -> str:
    """Those that accept an ordinary call, best first."""
    query = torch.empty((1, 1, 128, 64), dtype=dtype, device=device)
    names = [backend.NAME for backend in candidates(check_call(query, query, query).compile(), {})]
    usable = [name for name in names if _COMPILERS.get(name) not in missing]
    return f"{str(dtype).removeprefix('torch.'):10}{', '.join(usable)}"


if __name__ == "__main__":
    main()
