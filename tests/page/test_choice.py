"""The chat page on a server with several models."""

import pytest

from runtime_core.testing import write_tiny_model
from tests.support.servers import with_models

expect = pytest.importorskip("playwright.sync_api", reason="the page's tests need playwright").expect

ODD = "<b>two & three"


def test_the_chosen_model_answers(tab, tmp_path):
    sources = dict.fromkeys(["one", ODD], write_tiny_model(tmp_path / "tiny.gguf", width=64))
    with with_models(sources, {"chat_template": "{{ messages[-1].content }}"}, defaults={"max_tokens": 2}) as server:
        tab.goto(server.url)
        expect(tab.locator("#device")).to_have_text("· unloaded")
        tab.locator("#models").select_option(ODD)
        tab.locator("#message").fill("abc")
        tab.keyboard.press("Enter")
        expect(tab.locator(".outcome")).to_contain_text("2 tokens")
        expect(tab.locator("#model")).to_have_text(ODD)
        expect(tab.locator("#device")).to_contain_text("numpy")
        tab.goto("about:blank")
        assert server.ask("/stats").json()["models"] == {"one": "unloaded", ODD: "loaded"}
