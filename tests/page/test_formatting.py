"""Answers as Markdown."""

import json

from runtime_core.server.markdown import Renderer
from tests.page.helpers import expect, next_poll
from tests.support.servers import until

CODE = 'def f():\n\treturn "<b>"  # é'
TEXT = f"# Title 🙂\r\n\r\n*One* [link](https://example.com/a)\n\n```python\n{CODE}\n```\n\n"
TEXT += "|a|b|\n|-|-:|\n|1|2|\n\n3. c\n\n4"


def test_an_answer_is_formatted_as_it_grows(page, ask):
    def parse():
        """Let the next request to the parser through, and return its text."""
        while not held:
            page.wait_for_timeout(10)
        (route := held.pop()).continue_()
        return route.request.post_data_json["text"]

    held = []
    page.route("**/page/markdown", lambda route: held.append(route))
    answer = ask("hello")
    answer.say(TEXT)
    assert parse() == TEXT
    title = page.wait_for_selector(".answer h3")
    answer.say(". **d**")
    expect(page.locator(".answer")).to_contain_text("4. **d**")
    next_poll(page)
    assert parse() == "3. c\n\n4. **d**"
    expect(page.locator(".answer ol[start='3'] > li")).to_have_text(["c", "d"])
    expect(page.locator(".answer > *")).to_have_count(5)
    assert title.is_visible()
    answer.finish()
    assert parse() == f"{TEXT}. **d**"
    title.wait_for_element_state("hidden")  # as the whole is replaced

    for selector, text in {"h3": "Title 🙂", "em": "One", "td.right": "2", "pre .string": '"<b>"'}.items():
        expect(page.locator(f".answer {selector}")).to_have_text(text)
    expect(page.locator(".answer a")).to_have_attribute("href", "https://example.com/a")
    page.locator("figure button").click()
    until(lambda: page.evaluate("navigator.clipboard.readText()") == CODE)
    page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined })")  # as over plain HTTP
    page.locator(".assistant .actions").get_by_text("Copy").click()
    page.press("#message", "Control+V")
    expect(page.locator("#message")).to_have_value(f"{TEXT}. **d**".replace("\r", ""))


def test_nothing_runs_and_no_image_is_fetched(page, server, ask):
    ask.turn("hello", f"![cat]({server.url}/cat.png) [a](javascript:window.broken=1) <b>b</b>")
    expect(page.locator(".answer a")).to_have_text(["cat"])
    expect(page.locator(".answer")).to_have_text("cat [a](javascript:window.broken=1) <b>b</b>")

    # The page would not trust even the server's tree.
    nodes = [["script", {}, "window.broken=1"], ["img", {"src": f"{server.url}/cat.png"}], ["constructor", {}]]
    nodes += [["a", {"href": "javascript:1"}, "a"], ["em", {"onclick": "1"}, "b"], ["span", {"class": "unseen"}, "c"]]
    body = json.dumps({"blocks": [["p", {}, *nodes]], "settled_blocks": 0, "settled_lines": 0})
    page.route("**/page/markdown", lambda route: route.fulfill(body=body))
    page.reload()
    expect(page.locator(".answer em")).to_be_visible()
    assert page.locator(".answer p").inner_html() == (
        '<span>window.broken=1</span><span></span><span></span><span>a</span><em>b</em><span class="">c</span>'
        '<span class="plain"></span>'
    )


def test_text_is_plain_until_the_server_can_format_it(page, ask):
    page.route("**/page/markdown", lambda route: route.abort())
    with page.expect_event("requestfailed"):
        ask("hello").say("**bold**")
    expect(page.locator(".answer")).to_have_text("**bold**")
    page.unroute_all()
    next_poll(page)
    expect(page.locator(".answer strong")).to_have_text("bold")


def test_a_failure_of_the_parser_is_told(page, ask, monkeypatch):
    monkeypatch.setattr(Renderer, "_exchange", lambda self, line: b"")
    ask("hello").say("**bold**")
    expect(page.locator(".answer")).to_contain_text("**bold**The process that formats text ended")
