"""A server that goes away, a full context, slips of the hand, and numbers as people type them."""

import contextlib
from urllib.parse import urlsplit

from runtime_core import LLM, Error, OutOfMemory
from runtime_core.testing import write_tiny_model
from tests.page.helpers import expect, next_poll, press, set_options
from tests.support import servers


def test_a_message_is_retried_once_the_server_is_back(model, visit, ask, monkeypatch):
    with servers.in_a_thread(model) as first:
        page = visit(first)
        expect(page.locator("#state")).to_have_text("Ready")
    page.fill("#message", "hello")
    page.keyboard.press("Enter")
    expect(page.locator("#trouble")).to_have_text("The server cannot be reached")
    expect(page.locator(".outcome")).to_have_text("Not answered")

    listen = servers.listen
    monkeypatch.setattr(servers, "listen", lambda host, _, settings: listen(host, urlsplit(first.url).port, settings))
    with servers.in_a_thread(model, name="another"):
        next_poll(page)
        expect(page.locator("h1")).to_have_text("another")
        expect(page.locator("body")).not_to_contain_text("cannot be reached", use_inner_text=True)
        answer = ask.by("Retry")
        assert answer.said == [("user", "hello")]
        answer.finish()
        expect(page.locator(".outcome")).to_contain_text("6 tokens")


def test_an_error_lasts_as_long_as_its_cause(page, server, model, ask):
    error = page.get_by_role("alert")
    expect(page.locator("#state")).to_have_text("Ready")
    server.service.model = None
    page.fill("#message", "hello")
    page.keyboard.press("Enter")
    expect(error).to_contain_text("The model is loading")
    expect(page.locator("#state")).to_have_text("Loading")
    server.service.model = model
    next_poll(page)
    expect(error).to_be_hidden()

    with page.expect_response("**/stats*"):
        ask.by("Retry").fail(OutOfMemory("no room"))
    expect(error).to_have_text("no room")  # though the server is well
    answer = ask.by("Retry")
    answer.say("Hel")
    answer.fail(Error("device lost"))
    expect(error).to_have_text("device lost")
    assert ask.by("Continue").said == [("user", "hello"), ("assistant", "Hel")]
    expect(error).to_be_hidden()


def test_the_advice_for_a_full_context_works(visit, tmp_path):
    def send(text):
        page.fill("#message", text)
        page.locator("#send").click()

    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with contextlib.ExitStack() as stack:
        path = write_tiny_model(tmp_path / "tiny.gguf", width=64)
        llm = stack.enter_context(LLM(path, device="numpy", threads=1, ctx_size=64, chat_template=template))
        [letter] = llm.tokenize("7")
        assert len(llm.tokenize("7" * 50)) == 50
        defaults = {"max_tokens": 10, "logit_bias": {letter: 100}}
        page = visit(stack.enter_context(servers.in_a_thread(llm, defaults=defaults)))
        advice, outcome = page.get_by_role("alert"), page.locator(".outcome").last

        for length in (5, 5, 5, 15):  # the last answer has room for four tokens
            send("7" * length)
        expect(advice).to_contain_text("The context is full")
        expect(page.locator("#room")).to_have_text("0 tokens left")
        press(page, "Drop early turns")
        expect(page.locator(".answer").last).to_have_text("7" * 14)
        expect(page.locator(".left-out")).to_have_count(4)

        send("7" * 50)  # which fits only after dropping twice
        press(page, "Drop early turns")
        expect(outcome).to_contain_text("10 tokens")
        expect(page.locator(".left-out")).to_have_count(8)

        send("7" * 70)
        press(page, "Drop early turns")
        expect(advice).to_contain_text("too long by itself. The prompt has 70 tokens, but the context holds 64.")
        press(page, "Edit message")
        page.get_by_label("Edited message").fill("7" * 9)
        press(page, "Send again")
        expect(outcome).to_contain_text("10 tokens")

        send("7" * 54)
        page.locator(".advice").get_by_role("button", name="New chat").click()
        expect(page.locator("#message")).to_have_value("7" * 54)
        page.keyboard.press("Enter")
        expect(advice).to_contain_text("This one turn has filled the context")


def test_no_slip_sends_the_draft(page, ask):
    def twice(key):
        page.keyboard.press(key)
        expect(page.locator("#send")).to_be_enabled()
        page.keyboard.press(key)

    ask("one").say("a")
    expect(page.locator(".answer")).to_have_text("a")
    page.fill("#message", "unsent")
    stop = page.locator("#stop").bounding_box()
    spot = stop["x"] + stop["width"] / 2, stop["y"] + stop["height"] / 2
    page.mouse.dblclick(*spot, delay=50)
    expect(page.locator(".outcome")).to_have_text("Stopped")
    page.mouse.click(*spot)  # as when the answer ends just before the click

    ask.by("Continue")
    page.focus("#stop")
    twice("Enter")

    page.focus(".opener")
    twice("Enter")

    press(page, "Options")
    page.get_by_label("Temperature").fill("1")
    twice("Enter")
    page.keyboard.press("Escape")

    page.get_by_role("button", name="More for one").click()
    press(page, "Rename")
    page.keyboard.down("Enter")
    page.focus("#message")
    page.keyboard.down("Enter")  # it repeats
    page.keyboard.up("Enter")
    page.focus("#chat")
    page.keyboard.type("!")
    expect(page.locator("#message")).to_have_value("unsent!")
    assert ask("two").said == [("user", "one"), ("assistant", "a"), ("user", "two")]


def test_numbers_are_read_as_they_were_meant_or_refused(page, ask):
    set_options(page, temperature=" 0,7", top_p=",5", min_p="\uff10.\uff12", repetition_penalty="1.")
    options = ask.turn("one", "1").options
    assert [options[name] for name in ("temperature", "top_p", "min_p", "repetition_penalty")] == [0.7, 0.5, 0.2, 1]

    press(page, "Options")
    for name, text in [("temperature", "7"), ("top_p", "0,7,1"), ("min_p", "-1"), ("max_tokens", "1,000")]:
        page.fill(f"[name={name}]", text)
    press(page, "Done")
    hints = [f"Use {hint}." for hint in ("a number from 0 to 2", "only digits, from 1 to 10,000,000")]
    expect(page.locator("small:not(:empty)")).to_have_text([*hints, *["Use a number from 0 to 1."] * 2])
    page.keyboard.press("Escape")
    page.fill("#message", "two")
    page.press("#message", "Enter")
    expect(page.get_by_label("Temperature")).to_be_focused()
    expect(page.locator(".question")).to_have_count(1)
