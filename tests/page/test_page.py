"""Holding a conversation."""

import base64
import io
import itertools

import pytest
from PIL import Image

from runtime_core import LLM, Error
from runtime_core.testing import write_tiny_model
from tests.page.helpers import expect, next_poll, press, records, set_options
from tests.support.servers import until, with_models

HOSTILE = '<img src="x" onerror="window.broken = 1"></p><script>window.broken = 1</script> é🙂'


def test_the_policy_allows_only_the_page_itself(server):
    policy = server.ask("/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"} <= {*policy.split("; ")}
    assert "unsafe" not in policy


def test_all_text_stays_text(page, ask):
    expect(page.locator("#message")).to_be_focused()
    answer = ask(HOSTILE)
    answer.say(reasoning=HOSTILE)
    answer.say(HOSTILE)
    expect(page.locator(".answer p")).to_have_text(HOSTILE)
    expect(page.locator(".thinking")).to_be_hidden()
    page.locator("article summary").click()
    expect(page.locator(".thinking")).to_be_visible()
    answer.finish()
    for part in (".question", ".thinking", "#spoken"):
        expect(page.locator(part)).to_have_text(HOSTILE)
    ask("again").fail(Error(HOSTILE))
    expect(page.get_by_role("alert")).to_have_text(HOSTILE)
    expect(page.locator("h1")).to_have_text("<i>tiny</i>")
    expect(page.locator(".opener")).to_contain_text(HOSTILE[:30])
    assert page.evaluate("[document.querySelectorAll('img, i, p script').length, window.broken]") == [0, None]


def test_turns_options_and_a_new_chat(page, ask):
    page.fill("#message", "one")
    page.dispatch_event("#message", "keydown", {"key": "Enter", "isComposing": True})
    page.press("#message", "Shift+Enter")
    page.keyboard.type("two")
    first = ask()
    assert first.said == [("user", "one\ntwo")]
    assert "temperature" not in first.options
    first.say("three")
    first.finish()

    set_options(page, system="Be brief.", temperature="0", top_k="5")
    second = ask("four")
    assert second.said == [("system", "Be brief."), ("user", "one\ntwo"), ("assistant", "three"), ("user", "four")]
    assert (second.options["temperature"], second.options["top_k"]) == (0, 5)

    page.keyboard.press("Control+Shift+O")
    expect(page.locator("article")).to_have_count(0)
    assert ask("five").said == [("system", "Be brief."), ("user", "five")]
    second.say("meanwhile")  # an answer goes on while another chat is shown
    second.finish()
    expect(page.locator(".answering")).to_have_count(1)
    press(page, "one two")
    expect(page.locator(".answer")).to_have_text(["three", "meanwhile"])


def test_an_answer_is_stopped_continued_and_regenerated(page, ask):
    answer = ask("count")
    answer.say("1, 2")
    expect(page.locator(".answer")).to_have_text("1, 2")
    page.keyboard.press("Escape")
    until(lambda: answer.cancelled)
    expect(page.locator(".outcome")).to_have_text("Stopped")

    rest = ask.by("Continue")
    assert (rest.said, rest.options["continue_final_message"]) == ([("user", "count"), ("assistant", "1, 2")], True)
    rest.say(", 3")
    rest.finish("length")
    expect(page.locator(".outcome")).to_contain_text("Cut off at the limit")
    expect(page.locator(".answer")).to_have_text("1, 2, 3")

    again = ask.by("Regenerate")
    assert again.said == [("user", "count")]
    again.say("1, 2, 3")
    again.finish()
    expect(page.locator("#notices")).to_contain_text("At temperature 0")


def test_a_message_is_edited_and_that_is_undone(page, ask):
    ask.turn("one", "1")
    ask.turn("two", "2")
    page.keyboard.press("ArrowUp")
    expect(page.get_by_label("Edited message")).to_have_value("two")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Edit").first.click()
    page.keyboard.type(" more")
    for key in ({"key": "Escape", "isComposing": True}, {"key": "Enter", "keyCode": 229}):  # an input method's
        page.get_by_label("Edited message").dispatch_event("keydown", key)
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")  # a reload would ask
    page.keyboard.type("!")
    page.keyboard.press("Enter")
    assert ask.next().said == [("user", "one more!")]
    expect(page.locator(".question")).to_have_text(["one more!"])
    press(page, "Undo")
    expect(page.locator(".question, .answer")).to_have_text(["one", "1", "two", "2"])


def test_pictures_and_text_files_are_attached(server, visit, ask, monkeypatch):
    def file(name, kind, content):
        return {"name": name, "mimeType": kind, "buffer": content}

    monkeypatch.setattr(LLM, "sees_images", True)
    page = visit(server)
    Image.new("RGB", (4096, 100), "red").save(wide := io.BytesIO(), "PNG")
    files = [file("wide.png", "image/png", wide.getvalue()), file("a.md", "", "é\r\n```\r".encode("utf-16"))]
    files += [file("b.bin", "", b"a\0b"), file("c.png", "image/png", b"no"), file("d.txt", "", b"a" * (2**20 + 1))]
    files += [file("e.rtf", "", rb"{\rtf1 a}"), file("f.txt", "", "é".encode("cp1252"))]
    page.set_input_files("#files", files)
    for refusal in ("b.bin was not attached: it is neither", "c.png was not attached", "over 1 MiB", "e.rtf", "f.txt"):
        expect(page.locator("#notices")).to_contain_text(refusal)
    until(lambda: "a.md" in str(records(page)))
    page.reload()
    expect(page.locator("#attached li")).to_have_count(2)
    [(_, [picture, text])] = ask("What?").said
    assert text == {"type": "text", "text": "a.md:\n````\né\n```\n````\n\nWhat?"}
    sent = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
    assert (sent.size, sent.getpixel((9, 9))) == ((2048, 50), pytest.approx((255, 0, 0), abs=3))
    expect(page.locator("article img")).to_be_visible()


@pytest.mark.parametrize("server", [{"api_keys": ["sésame"]}], indirect=True)
def test_it_asks_for_the_key(page, ask):
    field = page.get_by_label("API key")
    expect(field).to_be_focused()
    page.fill("#message", "hello")
    page.press("#message", "Enter")
    expect(page.locator(".outcome")).to_have_text("Not answered")
    field.fill("wrong")
    field.press("Enter")
    expect(page.locator("#trouble")).to_contain_text("did not accept")
    field.fill("sésame")
    field.press("Enter")
    expect(field).to_be_hidden()
    page.reload()
    expect(page.locator("#state")).to_have_text("Ready")
    assert ask.by("Retry").said == [("user", "hello")]


def test_the_figures_are_live(page, ask, model, monkeypatch):
    expect(page.locator("#device")).to_contain_text("numpy:CPU")
    expect(page.locator("#resident")).to_contain_text("iB")
    expect(page.locator("#draft .value")).to_have_text("No draft")
    stats = model.stats()  # so that a counter which is renamed there fails here
    for group, changes in {
        "kv": {"used_blocks": 3, "total_blocks": 8, "cached_blocks": 2},
        "graph_cache": {"hits": 9, "misses": 1, "entries": 4},
        "pool": {"used_bytes": 2**20, "reserved_bytes": 2**31},
        "requests": {"running": 1, "waiting": 5},
    }.items():
        assert changes.keys() <= stats[group].keys()
        stats[group] |= changes
    monkeypatch.setattr(model, "live_stats", lambda: stats | {"draft": {"drafted": 50, "accepted": 20}})

    answer = ask("hello")
    expect(page.locator(".waiting")).to_have_text("Waiting for its turn")
    answer.read(20, time_ms=4000)
    expect(page.locator(".waiting")).to_have_text("Reading the prompt: 20 of 40 tokens, about 8 s left")
    expect(page.locator("#room")).to_have_text(f"≈ {model.ctx_size - 40:,} tokens left")
    answer.say("a")
    expect(page.locator(".answer")).to_have_text("a")
    expect(page.locator(".waiting")).to_be_hidden()
    next_poll(page)
    answer.say("b")
    expect(page.locator("#rate")).to_contain_text("≈")
    answer.finish(draft_n=4, draft_n_accepted=3)
    expect(page.locator(".outcome")).to_have_text("6 tokens · 12.5 a second · 3 from the draft")
    next_poll(page)
    for figure, texts in {
        "rate": ["12.5", "latest answer"],
        "context": [f"{model.ctx_size - 46:,}", f"of {model.ctx_size:,} tokens"],
        "prefix": ["75%", "30 of 40 tokens"],
        "draft": ["40%", "of 50 tokens"],
        "kv": ["3 of 8", "2 cached"],
        "graphs": ["90%", "4 graphs kept"],
        "pool": ["1.0 MiB", "2.00 GiB reserved"],
        "requests": ["1 running", "5 waiting"],
    }.items():
        expect(page.locator(f"#{figure} summary span")).to_have_text(texts)
    graphs, compiles = stats["graph_cache"], itertools.count(1000)
    monkeypatch.setattr(model, "live_stats", lambda: stats | {"graph_cache": graphs | {"compiles": next(compiles)}})
    next_poll(page)
    expect(page.locator("#graphs .note")).to_have_text("4 graphs kept · compiling")


def test_polls_neither_overlap_nor_run_in_a_hidden_tab(page):
    def polls_after(*, hidden):
        page.evaluate("(value) => Object.defineProperty(document, 'hidden', { value, configurable: true })", hidden)
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        next_poll(page)
        return page.evaluate("polls")

    expect(page.locator("#state")).to_have_text("Ready")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true, configurable: true })")
    page.evaluate("() => { window.polls = 0; window.fetch = () => new Promise(() => polls++) }")  # never answered
    assert polls_after(hidden=True) == 0
    until(lambda: polls_after(hidden=False))
    assert polls_after(hidden=False) == 1


@pytest.mark.parametrize("server", [{"api_keys": ["key"]}], indirect=True)
def test_it_works_behind_a_prefix(page, server):
    def proxy(route):
        route.fulfill(response=route.fetch(url=server.url + (route.request.url.partition("/prefix")[2] or "/")))

    page.route(lambda url: "/prefix" in url, proxy)
    page.get_by_label("API key").fill("key")
    press(page, "Use key")
    page.goto(f"{server.url}/prefix")
    expect(page.locator("#trouble")).to_contain_text("needs an API key")  # that of the other address is not sent
    page.get_by_label("API key").fill("key")
    with page.expect_response(f"{server.url}/prefix/page/models"):
        press(page, "Use key")
    expect(page.locator("#state")).to_have_text("Ready")
    page.route("**/stats*", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    next_poll(page)
    expect(page.locator("#trouble")).to_have_text("The server cannot be reached by its proxy")


def test_it_works_on_a_phone(browser, server, ask):
    with browser.new_context(viewport={"width": 320, "height": 600}, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(server.url)
        page.fill("#message", "a")
        page.press("#message", "Enter")
        page.tap("#send")
        answer = ask.next()
        assert answer.said == [("user", "a\n")]
        wide = "w" * 200
        answer.say(f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|b|\n|-|-|\n")
        expect(page.locator("table")).to_be_attached()
        for button in ("#show-sidebar", "#show-options", "#show-figures", "#attach", "#stop", "#send"):
            expect(page.locator(button)).to_be_in_viewport(ratio=1)
        assert page.evaluate("[document.documentElement.scrollWidth, chat.scrollWidth]") == [320, 320]
        answer.finish()

        page.fill("#message", "unsent")
        expect(page.locator("#send")).to_be_enabled()
        page.tap("#show-sidebar")
        expect(page.locator(".opener")).to_be_in_viewport()
        send = page.locator("#send").bounding_box()
        page.touchscreen.tap(send["x"] + send["width"] - 8, send["y"] + 20)  # beside the drawer
        expect(page.locator(".opener")).to_be_hidden()
        page.tap("#show-figures")
        expect(page.locator("#rate .value")).to_be_in_viewport()
        expect(page.locator("#message")).to_have_value("unsent")


def test_the_chosen_model_answers(visit, tmp_path):
    odd = "<b>two & three"
    sources = dict.fromkeys(["one", odd], write_tiny_model(tmp_path / "tiny.gguf", width=64))
    with with_models(sources, {"chat_template": "{{ messages[-1].content }}"}, defaults={"max_tokens": 2}) as server:
        page = visit(server)
        expect(page.locator("#device")).to_have_text("· a message loads it")
        page.locator("#models").select_option(odd)
        page.fill("#message", "abc")
        page.press("#message", "Enter")
        expect(page.locator(".outcome")).to_contain_text(odd)
        page.reload()
        expect(page.locator("#models")).to_have_value(odd)
        expect(page.locator("#device")).to_contain_text("numpy")
        assert server.ask("/stats").json()["models"] == {"one": "unloaded", odd: "loaded"}


def test_the_page_knows_what_a_model_can_do(server, model, visit, ask, monkeypatch):
    monkeypatch.setattr(model, "adapters", {"pirate": 1.0})
    page = visit(server)
    page.locator("#models").select_option(label="pirate (adapter of <i>tiny</i>)")
    assert ask.turn("one", "1").options["lora"] == "pirate"
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": b""})
    expect(page.locator("#notices")).to_contain_text("pirate cannot see pictures")

    monkeypatch.setattr(model, "task", "embed")
    page.reload()
    expect(page.locator("#trouble")).to_contain_text("is an embedding model, which cannot chat")
    expect(page.locator("#models option:enabled")).to_have_count(0)
