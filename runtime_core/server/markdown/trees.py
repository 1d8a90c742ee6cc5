"""Turns Markdown into trees, with markdown-it-py and Pygments. A node is a text, or [tag, attributes, *children].

As a program it reads a JSON string a line, and prints the `document` of each, or null if that would cost too much. It
imports nothing of this package, so that it starts quickly.
"""

import contextlib
import itertools
import json
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_all_lexers, get_lexer_by_name

PARSE_SECONDS = 2.0  # of CPU time, for a text
HIGHLIGHT_SECONDS = 0.5  # for all of its code; what is left then stays plain
MAX_DEPTH = 48
MAX_REPLY_BYTES = 4 * 2**20

_MAX_LINK = 2048  # characters; a reference can be repeated many times
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LANGUAGES = {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}
_CLASSES = {  # in markdown.css, for a kind of token and those under it
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.String: "string",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "deleted",
    kinds.Number: "number",
    **dict.fromkeys([kinds.Name.Function, kinds.Name.Class, kinds.Name.Builtin, kinds.Name.Decorator], "name"),
    **dict.fromkeys([kinds.Name.Attribute, kinds.Name.Variable, kinds.Generic.Heading], "name"),
}

Node = list[Any]


class OutOfTime(BaseException):
    """No `except Exception` in a library can swallow it."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays as it was written."""
        return len(url) <= _MAX_LINK and bool(_LINK.match(url))


_parser = _Parser("js-default", {"maxNesting": MAX_DEPTH})  # CommonMark with tables and strikethrough, and no HTML


def document(text: str) -> dict[str, Any]:
    """Return the text's `blocks`. More text cannot change the first `settled_blocks`, which take `settled_lines`.

    The exception is a link that refers to a later definition.
    """
    with _cpu_limit(PARSE_SECONDS):
        tokens = _parser.parse(text)
        if any(token.level >= MAX_DEPTH - 1 for token in tokens):  # the parser drops the text of such a block
            raise RecursionError
        code: list[Node] = []
        blocks = _nodes(tokens, code)
    _highlight(code)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    # A line that is unfinished may yet join the block before it, as "2" does when it becomes "2. Next".
    whole_lines = len(re.findall(r"\r\n?|\n", text))
    settled = max(0, sum(start < whole_lines for start in starts) - 1)
    return {"blocks": blocks, "settled_blocks": settled, "settled_lines": starts[settled] if settled else 0}


def _nodes(tokens: Sequence[Token], code: list[Node]) -> list[Any]:
    """Nest the tokens, and add each block of code to `code`. Beyond MAX_DEPTH, emphasis becomes plain text."""
    open_nodes: list[Node] = [[]]
    runs = ((each.children or []) if each.type == "inline" else [each] for each in tokens)
    for token in itertools.chain.from_iterable(runs):
        parent = open_nodes[-1]
        if token.nesting < 0:
            open_nodes.pop()
        elif token.nesting == 0:
            parent.append(leaf := _leaf(token))
            if token.type in ("fence", "code_block"):
                code.append(leaf)
        elif token.hidden or len(open_nodes) > MAX_DEPTH:  # a tight list hides its paragraphs
            open_nodes.append(parent)
        else:
            parent.append(node := [token.tag, _attributes(token)])
            open_nodes.append(node)
    return open_nodes[0]


def _attributes(token: Token) -> dict[str, Any]:
    if style := token.attrs.get("style"):
        return {"align": str(style).removeprefix("text-align:")}
    return {name: token.attrs[name] for name in ("href", "start") if name in token.attrs}


def _leaf(token: Token) -> Any:
    match token.type:
        case "fence" | "code_block":
            language = next(iter(token.info.split()), "")[:40]
            return ["pre", {"language": language}, token.content.removesuffix("\n")]
        case "code_inline":
            return ["code", {}, token.content]
        case "image":  # a link to it, since loading it would tell another host of the conversation
            return ["a", {"href": token.attrs["src"]}, token.content or token.attrs["src"]]
        case "softbreak" | "hardbreak" | "hr":
            return [token.tag, {}]
    return token.content


def _highlight(code: list[Node]) -> None:
    seconds = HIGHLIGHT_SECONDS
    for node in code:
        language, text = node[1]["language"].lower(), node[2]
        if language not in _LANGUAGES or seconds <= 0:
            continue
        lexer = get_lexer_by_name(language)  # not under the limit, which could leave its import half done
        began = time.process_time()
        with contextlib.suppress(OutOfTime, Exception), _cpu_limit(seconds):  # a lexer's fault costs only the colours
            pieces = [(_class_of(kind), piece) for _, kind, piece in lexer.get_tokens_unprocessed(text + "\n")]
            if "".join(piece for _, piece in pieces) == text + "\n":  # what is copied must be what was written
                node[2:] = _spans(pieces)
        seconds -= time.process_time() - began


def _class_of(kind: Any) -> str:
    while kind and kind not in _CLASSES:
        kind = kind.parent
    return _CLASSES.get(kind, "")


def _spans(pieces: list[tuple[str, str]]) -> list[Any]:
    """Join neighbours of one class, and take off the line break that was added for the lexer."""
    groups = itertools.groupby((each for each in pieces if each[1]), key=lambda each: each[0])
    runs = [(name, "".join(piece for _, piece in group)) for name, group in groups]
    runs[-1] = runs[-1][0], runs[-1][1][:-1]
    return [["span", {"class": name}, text] if name else text for name, text in runs if text]


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block, even within a regular expression. Windows has only the caller's timeout."""

    def expire(*_: object) -> None:
        raise OutOfTime

    if sys.platform == "win32":
        yield
        return
    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _reply(line: bytes) -> str:
    try:
        reply = json.dumps(document(json.loads(line)), separators=(",", ":"))
    except (OutOfTime, RecursionError):
        return "null"
    return reply if len(reply) <= MAX_REPLY_BYTES else "null"


if __name__ == "__main__":
    for request in sys.stdin.buffer:
        print(_reply(request), flush=True)
