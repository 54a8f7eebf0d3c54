"""`python -m pliant`."""

import argparse
import importlib
import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterator, Sequence

import torch

from .attention import check_call
from .backends.plans import candidates
from .errors import ToolchainError
from .inspection import check
from .inspection.explanation import specified
from .runtime import cache, cuda, host, nvrtc

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_COMPILERS = {"cpu": "C++", "hopper": "NVRTC", "triton": "Triton"}  # by back end


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m pliant", description="Looks at pliant's set-up on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices, the compilers and the usable back ends")
    cache_parser = commands.add_parser("cache", help="show or clear the kernel cache")
    cache_parser.add_argument("action", choices=["show", "clear"], nargs="?", default="show")
    check_parser = commands.add_parser("check", help="compare results with dense attention, and time some calls")
    check_parser.add_argument("--device", type=_present_device, help="by default the first GPU, or else the CPU")
    chosen = parser.parse_args(arguments)
    try:
        if chosen.command == "check":
            _check(chosen.device)
        else:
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


def _present_device(name: str) -> torch.device:
    devices = {str(device): device for device, _ in _devices()}
    device = devices.get(name) or devices.get(f"{name}:0")
    if device is None:
        raise argparse.ArgumentTypeError(f"there is no {name!r} here, only {', '.join(devices)}")
    return device


def _check(device: torch.device | None) -> None:
    """Prints the report, and exits with status 1 if anything failed."""
    descriptions = dict(_devices())
    device = device or next((x for x in descriptions if x.type != "cpu"), torch.device("cpu"))
    for line in f"pliant {_version()}", *_set_up(set()), f"{device}: {descriptions[device]}{_architecture(device)}":
        print(check.without_paths(line), flush=True)
    failures = 0
    for finding in check.findings(device):
        print(finding.text, flush=True)
        failures += finding.has_failed
    print(f"\n{failures} FAILED." if failures else "\nAll passed.")
    if failures:
        sys.exit(1)


def _version() -> str:
    try:
        return importlib.metadata.version("pliant")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return ""
    card = torch.cuda.get_device_properties(device)
    size = f"{card.multi_processor_count} multiprocessors, {card.total_memory / 2**30:.0f} GiB"
    if cuda.is_nvidia(device):
        return f", sm_{card.major}{card.minor}, {size}, CUDA {torch.version.cuda}"
    return f", {card.gcnArchName}, {size}, ROCm {torch.version.hip}"


def _set_up(missing: set[str]) -> Iterator[str]:
    """Yields the versions of Python, PyTorch and the compilers. Those that are absent go into `missing`."""
    yield f"Python {platform.python_version()}, torch {torch.__version__}, {platform.system()} {platform.machine()}"
    for name, probe in {"C++": _cxx, "NVRTC": _nvrtc, "Triton": _triton}.items():
        try:
            yield f"{name}: {probe()}"
        except (ToolchainError, ImportError) as error:
            missing.add(name)
            yield f"{name}: missing: {error}"


def _info() -> Iterator[str]:
    missing: set[str] = set()
    yield from _set_up(missing)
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
    """Returns a line with the back ends that accept an ordinary call, best first."""
    query = torch.empty((1, 1, 128, 64), dtype=dtype, device=device)
    names = [backend.NAME for backend in candidates(specified(check_call(query, query, query))[0], {})]
    usable = [name for name in names if _COMPILERS.get(name) not in missing]
    return f"{str(dtype).removeprefix('torch.'):10}{', '.join(usable)}"


if __name__ == "__main__":
    main()
