"""The route that parses Markdown for the chat page."""

import asyncio
import json
import sys

import pytest

from runtime_core.server.failures import Failure
from runtime_core.server.markdown import MAX_CHARACTERS, Renderer, renderer, trees
from tests.support.servers import in_a_thread

MIXED = "# A\n\nb\nc\n===\n\n1. d\n\n   e\n\n2. f\n\ng\n|h|i|\n|-|-|\n|j|k|\n\n"
MIXED += "```c\nl\n\nm\n```\n> n\no\r\n\r\n- - -\n\n    p\n\n    q\n"


def blocks(text):
    return trees.document(text)["blocks"]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def depth_of(node):
    return 0 if isinstance(node, str) else 1 + max(map(depth_of, node[2:]), default=0)


def test_a_text_parsed_as_it_grows_equals_the_whole():
    settled, lines = [], 0
    for end in range(len(MIXED) + 1):
        tail = trees.document("".join(MIXED[:end].splitlines(keepends=True)[lines:]))
        assert settled + tail["blocks"] == blocks(MIXED[:end])
        settled += tail["blocks"][: tail["settled_blocks"]]
        lines += tail["settled_lines"]
    assert len(settled) == len(blocks(MIXED)) - 1


@pytest.mark.parametrize("text", ["[a](javascript:b)", "[a](/health)", "![a](data:image/png,b)", "<file:///a>", "<b>"])
def test_other_links_and_html_stay_as_they_were_written(text):
    assert blocks(text) == [["p", {}, text]]


@pytest.mark.parametrize("language", ["python", "Bash", "console", "pycon", "json", "diff", "unknown", ""])
def test_highlighting_keeps_the_code(language):
    code = '\n$ if x "a"  \n>>> 1\n\t+ é\n'
    [block] = blocks(f"```{language}\n{code}\n```")
    assert text_of(block) == code


def test_depth_is_bounded():
    [block] = blocks("*" * 1000 + "a" + "*" * 1000)
    assert (depth_of(block), text_of(block)) == (trees.MAX_DEPTH, "a")
    for depth in range(20, 50):  # no text is lost: it is either all there or refused
        for mark in ("> ", "- "):
            reply = trees._reply(json.dumps(f"{mark * depth}deep\n\nafter").encode())
            assert reply == "null" or ("deep" in reply and "after" in reply)
    assert reply == "null"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no timer of CPU time")
def test_a_stalled_lexer_costs_only_the_colours(monkeypatch):
    from pygments.lexer import RegexLexer

    class Stalling(RegexLexer):
        tokens = {"root": [(r"(a+)+b", trees.kinds.Keyword)]}  # noqa: RUF012

    monkeypatch.setattr(trees, "get_lexer_by_name", lambda name: Stalling())
    monkeypatch.setattr(trees, "HIGHLIGHT_SECONDS", 0.02)
    assert blocks(f"```c\n{'a' * 80}\n```") == [["pre", {"language": "c"}, "a" * 80]]


def test_a_stuck_process_is_replaced_and_the_queue_is_bounded(monkeypatch):
    async def two_at_once():
        return await asyncio.gather(own.render("a"), own.render("b"), return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(renderer, "_COMMAND", [sys.executable, "-c", "import time; time.sleep(100)"])
        patch.setattr(renderer, "WAIT_SECONDS", 0.1)
        patch.setattr(renderer, "MAX_WAITING", 1)
        own = Renderer()
        assert [Failure.from_error(each).status for each in asyncio.run(two_at_once())] == [500, 429]
    assert b'["em",{},"a"]' in asyncio.run(own.render("*a*"))
    own._process.stdin.close()  # as when the server is killed
    assert own._process.wait(60) == 0
    assert b'["em",{},"b"]' in asyncio.run(own.render("*b*"))
    own.close()


def test_the_route_needs_the_key_and_bounds_its_sizes(alone):
    with in_a_thread(alone, api_keys=["key"]) as server:
        amplified = f"[a]: http://a/{'b' * 2000}\n\n" + "[a] " * 2200
        replies = [server.ask("/page/markdown", {"text": text}, x_api_key="key") for text in (amplified, "é\u2028\n\0")]
        assert [reply.status for reply in replies] == [400, 200]
        assert server.ask("/page/markdown", {"text": "a" * (MAX_CHARACTERS + 1)}, x_api_key="key").status == 400
        assert [server.ask(*each).status for each in (["/page/markdown", {"text": ""}], ["/page/models"])] == [401, 401]
