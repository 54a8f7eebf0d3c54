"""Prints a graph as a formula."""

from collections import Counter
from collections.abc import Sequence

from ..compiler.ir.graph import Node, Number, is_integer, walk

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
}
_PREFIX = {"neg": "-", "not": "~"}
_INPUTS = {"q": "q_idx", "kv": "kv_idx", "diagonal": "q_idx - kv_idx"}
_LONGEST_INLINE = 60  # characters


def formula_of(root: Node, parameters: Sequence[Number]) -> str:
    """Formats a graph, with a line for each long or shared term. Captures are `t0`, `t1` and so on."""
    order = walk(root)
    uses = Counter(arg for node in order for arg in node.args)
    lines: list[str] = []
    bare: dict[Node, str] = {}
    operand: dict[Node, str] = {}  # in brackets, if it needs them
    for node in order:
        if node.op == "cast" and is_integer(node.dtype) and is_integer(node.args[0].dtype):
            bare[node], operand[node] = bare[node.args[0]], operand[node.args[0]]
            continue
        text = _spelled(node, [(operand if node.op in _INFIX | _PREFIX else bare)[x] for x in node.args], parameters)
        if node.args and node is not root and (uses[node] > 1 or len(text) > _LONGEST_INLINE):
            bare[node] = operand[node] = f"x{len(lines)}"
            lines.append(f"{bare[node]} = {text}")
        else:
            bare[node], operand[node] = text, f"({text})" if node.op in _INFIX or node.value == "diagonal" else text
    return "\n".join([*lines, bare[root]])


def _spelled(node: Node, args: list[str], parameters: Sequence[Number]) -> str:
    match node.op:
        case "input":
            return _INPUTS.get(node.value, node.value)
        case "const":
            return f"{node.value:.7g}" if node.dtype.is_floating_point else str(node.value)
        case "parameter":
            return f"argument({parameters[node.value]})"
        case "size" | "stride":
            return f"t{node.value[0]}.{node.op}({node.value[1]})"
        case "load":
            return f"t{node.value[0]}[{', '.join(args) or '()'}]"
        case "cast" | "fit":
            return f"{str(node.value if node.op == 'fit' else node.dtype).removeprefix('torch.')}({args[0]})"
        case "mul" if args == ["(q_idx - kv_idx)", "-1"]:
            return "kv_idx - q_idx"
        case op if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        case op if op in _PREFIX:
            return _PREFIX[op] + args[0]
    return f"{node.op}({', '.join(args)})"
