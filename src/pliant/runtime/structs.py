"""Reads the layout of a kernel's arguments from its C++ source, so that they are declared once, where they are used.

A struct's members must come first, ended by a blank line if methods follow. The host names a member as `parent.member`,
however deep the parent lies: `args.schedule.items` is `"schedule.items"`.
"""

import itertools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Values = Mapping[str, Any]

_SCALARS = {"char": "c", "int": "i", "u32": "I", "i64": "q", "float": "f", "double": "d", "*": "Q"}
_GIVEN_AS_BYTES = "Captures"  # its members differ from mod to mod
_STRUCT = re.compile(r"^struct (?:alignas\((\d+)\) )?(\w+) \{(.*?)(?:\n\n|\};)", re.MULTILINE | re.DOTALL)
_DECLARATION = re.compile(r"\s*(?:const |__grid_constant__ |(?:un)?signed )*(\w+)(.+)", re.DOTALL)
_DECLARATOR = re.compile(r"\s*(\*?)\s*(\w+)(?:\[([\w +]+)\])?\s*")


class Member(NamedTuple):
    path: tuple[str, ...]
    offset: int
    code: str  # as the `struct` module spells it


class _Type(NamedTuple):
    members: tuple[Member, ...]
    size: int
    alignment: int


class Layout:
    """Packs named values as a C++ compiler lays out a list of declarations. Values that it lacks are a `KeyError`."""

    def __init__(self, members: tuple[Member, ...], size: int) -> None:
        self.members, self.size = members, size
        self._names = [".".join(member.path[-2:]) for member in members]
        self._zeros = {name: b"" if x.code[-1] == "s" else 0 for name, x in zip(self._names, members, strict=True)}
        self._format, self._in_order = _format_of(members, size), operator.itemgetter(*self._names)

    def pack(self, values: Values) -> bytes:
        return self._format.pack(*self._in_order(values))

    def packer(self, fixed: Values) -> Callable[[Any, Values], None]:
        """Returns a function that packs into a buffer, given only the other values. It is several times as quick."""
        whole, members, constants = self.pack({**self._zeros, **fixed}), [], {}
        for is_fixed, run in itertools.groupby(zip(self._names, self.members, strict=True), lambda x: x[0] in fixed):
            named = list(run)
            if is_fixed:
                start, (_, last, code) = named[0][1].offset, named[-1][1]
                constants[str(start)] = whole[start : last + struct.calcsize(code)]
                named = [(str(start), Member((), start, f"{len(constants[str(start)])}s"))]
            members += named
        names, pack_into = [name for name, _ in members], _format_of([x for _, x in members], self.size).pack_into
        in_order = operator.itemgetter(*names)
        return lambda buffer, values: pack_into(buffer, 0, *in_order({**values, **constants}))


def _format_of(members: Sequence[Member], size: int) -> struct.Struct:
    codes, end = [], 0
    for _, offset, code in members:
        codes.append(f"{offset - end}x{code}")
        end = offset + struct.calcsize(code)
    return struct.Struct(f"={''.join(codes)}{size - end}x")


class Declarations:
    """The structs, integer constants and kernels that some files declare."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._text = re.sub(r"^ *//.*\n|//.*", "", "\n".join(files.values()), flags=re.MULTILINE)
        self._structs = {name: (int(aligned or 1), body) for aligned, name, body in _STRUCT.findall(self._text)}

    def parameters_of(self, kernel: str) -> Layout:
        (parameters,) = re.findall(rf"void {kernel}\((.*?)\) \{{", self._text, re.DOTALL)
        return Layout(*self._laid_out(parameters.split(","))[:2])

    def members_of(self, name: str, skipped: int = 0) -> Layout:
        """Returns the layout of a struct, less its first `skipped` declarations."""
        return Layout(*self._laid_out(self._structs[name][1].split(";")[skipped:])[:2])

    def _type(self, name: str) -> _Type:
        if name in _SCALARS:
            size = struct.calcsize(_SCALARS[name])
            return _Type((Member((), 0, _SCALARS[name]),), size, size)
        alignment, body = self._structs[name]
        found = self._laid_out(body.split(";"), alignment)
        return _as_bytes(found.size, found.alignment) if name == _GIVEN_AS_BYTES else found

    def _laid_out(self, declarations: list[str], alignment: int = 1) -> _Type:
        members, size = [], 0
        for name, kind in self._variables(declarations):
            size += -size % kind.alignment
            members += [Member((name, *path), size + offset, code) for path, offset, code in kind.members]
            size, alignment = size + kind.size, max(alignment, kind.alignment)
        return _Type(tuple(members), size + -size % alignment, alignment)

    def _variables(self, declarations: list[str]) -> Iterator[tuple[str, _Type]]:
        for declaration in filter(str.strip, declarations):
            base, declarators = _parsed(_DECLARATION, declaration)
            for declarator in declarators.split(","):
                star, name, count = _parsed(_DECLARATOR, declarator)
                kind = self._type(star or base)
                yield name, kind if count is None else _as_bytes(kind.size * self._number(count), kind.alignment)

    def _number(self, text: str) -> int:
        if "+" in text:
            return sum(map(self._number, text.split(" + ")))
        return int(text if text.isdecimal() else re.findall(rf"constexpr int {text} = (\d+);", self._text)[0])


def _as_bytes(size: int, alignment: int) -> _Type:
    return _Type((Member((), 0, f"{size}s"),), size, alignment)


def _parsed(pattern: re.Pattern[str], text: str) -> tuple[Any, ...]:
    match = pattern.fullmatch(text)
    if match is None:
        raise ValueError(f"a kernel's argument is not a plain declaration: {text.strip()}")
    return match.groups()


def within(parent: str, **members: Any) -> dict[str, Any]:
    """Returns the values of one struct, under the names that a `Layout` looks for."""
    return {f"{parent}.{name}": value for name, value in members.items()}


def words(values: list[int]) -> bytes:
    """Returns an array of `i64` or of pointers."""
    return struct.pack(f"{len(values)}q", *values)
