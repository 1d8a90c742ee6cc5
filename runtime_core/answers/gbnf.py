"""Translates a grammar from llama.cpp's notation, GBNF, into llguidance's Lark.

llguidance's own translator makes a terminal of every rule that it can. Its lexer never backtracks, so `[a-z]+` as a
terminal would swallow a following "s". Here a grammar is either one terminal, or has one for each character.
"""

import re
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as syntax

from runtime_core.answers.scalars import literal
from runtime_core.errors import OptionError

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def from_gbnf(text: str) -> str:
    try:
        rules = syntax.GrammarParser().parse(_ESCAPE.sub(_without_long_escapes, text))
    except (syntax.GbnfToLarkError, IndexError, ValueError) as error:
        raise OptionError(f"grammar is not GBNF ({error!s:.200})", remedy="correct it") from None
    uses = {name: _references(rule) for name, rule in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise OptionError(f"grammar has no rule {min(missing):.60}", remedy="add it")
    try:
        TopologicalSorter(uses).prepare()
        prefix = "R"  # with no recursion it is a regular expression, which is much faster
    except CycleError:
        prefix = "r"
    names = {name: f"{prefix}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_written(rule.alternatives, names)}" for name, rule in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _without_long_escapes(escape: re.Match[str]) -> str:
    """The parser drops the leading zeros of these, so it is given the character or a short escape."""
    if len(escape[1]) <= 3:
        return escape[0]
    code = int(escape[1][1:], 16)
    return f"\\x{code:02x}" if code < 256 else chr(code).encode().decode()  # which refuses half a surrogate pair


def _references(node: syntax.ASTNode) -> set[str]:
    own = {node.name} if isinstance(node, syntax.RuleRefNode) else set()
    return own.union(*map(_references, node.children()))


def _written(node: syntax.ASTNode, names: dict[str, str]) -> str:
    parts = [_written(child, names) for child in node.children()]
    match node:
        case syntax.RuleRefNode():
            return names[node.name]
        case syntax.RegexNode():
            return "/(?s:.)/" if node.rx == "." else "/" + re.sub("([&~])", r"\\\1", node.rx) + "/"
        case syntax.LiteralNode():
            parts = list(map(literal, _ESCAPE.sub(_unescaped, node.value)))
        case syntax.RepetitionNode() if node.max_times != 0:
            return f"({parts[0]}){{{node.min_times},{node.max_times or ''}}}"
        case syntax.RepetitionNode():
            parts = []
        case syntax.AlternativeNode():
            return f"({' | '.join(parts)})"
    return " ".join(parts) or '""'


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _CONTROLS.get(escape[1], escape[1])
