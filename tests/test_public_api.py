"""What has been released stays. `public_api.txt` lists it: a line may be added or gain an optional argument."""

import dataclasses
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import pliant
from pliant.__main__ import main

LINES = Path(__file__).with_name("public_api.txt").read_text("utf-8").splitlines()
RELEASED = {line.partition("(")[0]: line.partition("(")[2].removesuffix(")") for line in LINES}


def exported(name):
    """The name, and the public names below it."""
    thing = pkgutil.resolve_name(name)
    if inspect.ismodule(thing):
        members = thing.__all__
    else:
        members = [x for x in vars(thing) if not x.startswith("_")] if inspect.isclass(thing) else []
    return {name}.union(*(exported(f"{name}.{member}") for member in members))


def parameters(function):
    """Less the annotations. A default that is a function goes by its name, which pliant and PyTorch share."""
    plain = lambda x: x.replace(
        annotation=x.empty, default=x.default.__name__ if inspect.isfunction(x.default) else x.default
    )
    return [plain(x) for x in inspect.signature(function).parameters.values()]


def accepts_the_calls_of(old, new):
    old = parameters(old)
    required = {x.name for x in old if x.default is x.empty}
    new = [x.replace(default=x.empty) if x.name in required else x for x in parameters(new)]  # may have gained one
    by_position = [x for x in old if x.kind != x.KEYWORD_ONLY]
    added = [x for x in new if x not in old]
    return (
        new[: len(by_position)] == by_position
        and all(x in new for x in old)
        and all(x.default is not x.empty for x in added)
    )


def test_the_names():
    assert exported("pliant") == {"pliant", *RELEASED}


@pytest.mark.parametrize("name", [line.partition("(")[0] for line in LINES if "(" in line])
def test_a_signature(name):
    released = eval(f"lambda {RELEASED[name]}: None")
    assert accepts_the_calls_of(released, pkgutil.resolve_name(name))


@pytest.mark.parametrize("changed", ["a, *, b=1, c=2", "a, c=2, b=1", "a, b=0, *, c=2", "a, b=1", "a, b=1, *, c=2, d"])
def test_a_breaking_change_is_noticed(changed):
    assert not accepts_the_calls_of(lambda a, b=1, *, c=2: None, eval(f"lambda {changed}: None"))


@pytest.mark.parametrize("name", sorted({*pytorch.__all__, "BlockMask.from_kv_blocks"} - {"FlexKernelOptions"}))
def test_flex_attentions_calls_are_accepted(name):
    assert accepts_the_calls_of(*(pkgutil.resolve_name(f"{home.__name__}:{name}") for home in (pytorch, pliant)))


def test_the_kernel_options():
    assert {*pytorch.FlexKernelOptions.__annotations__, "AUTOTUNE"} <= set(pliant.FlexKernelOptions.__annotations__)


def test_the_attributes_of_an_explanation():
    fields = dataclasses.fields(pliant.explain(*torch.zeros(3, 1, 1, 4, 8), kernel_options={"BACKEND": "REFERENCE"}))
    released = "backend declined score_mod mask_mod captures skipped partial full wasted source"
    assert set(released.split()) <= {field.name for field in fields}


@pytest.mark.parametrize("command", ["info", "cache", "cache show", "cache clear"])
def test_the_command_line(command, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    main(command.split())
    assert (torch.__version__ if command == "info" else str(tmp_path)) in capsys.readouterr().out
