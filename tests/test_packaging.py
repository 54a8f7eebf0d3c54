"""pliant as pip installs it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from compiled import run_python

ROOT = Path(__file__).parents[1]
TRAINING_STEP = """if True:
    import conftest, oracle, pliant
    cpu = conftest.Backend("CPU", "cpu", conftest.ALL_DTYPES)
    biased = lambda s, b, h, i, j, bias: s + bias[j]
    oracle.check(cpu, *cpu.inputs(q_len=40), biased, pliant.masks.causal, trained=[cpu.randn(40)], block_size=16)
    print(pliant.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with pliant from a git URL. pip goes by way of a wheel, so both git and setuptools could lose a file."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    repository, site = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "src", repository / "src")
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, repository)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in ("init",), ("add", "."), ("commit", "-m", "test"):
        run(*git, *command, cwd=repository)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, f"git+{repository.as_uri()}")
    return site


def test_every_source_is_installed(site):
    assert files_in(site / "pliant") == files_in(ROOT / "src" / "pliant")


def test_the_installed_package_compiles_and_trains(site):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(ROOT / "tests")])}
    assert Path(run(sys.executable, "-c", TRAINING_STEP, cwd=site, env=environment).strip()).is_relative_to(site)


def test_importing_loads_only_what_stored_masks_and_programs_name():
    """These take a hundredth of a second. The compiler, Dynamo, Triton or `BlockMask` would take far more."""
    source = "import sys, torch; before = set(sys.modules); import pliant; print(*set(sys.modules) - before)"
    needed = {"", ".errors", ".torch_internals", ".sparsity", ".sparsity.tile_map"}
    needed |= {".torch_ops", ".torch_ops.operators", ".torch_ops.schema"}
    loaded = {name for name in run_python(source).split() if name not in sys.stdlib_module_names}
    assert loaded == {f"pliant{name}" for name in needed}
