import pytest

from runtime_core import Error
from tests.support.servers import until

expect = pytest.importorskip("playwright.sync_api", reason="the page's tests need playwright").expect

HOSTILE = '<img src="x" onerror="window.broken = 1"></p><script>window.broken = 1</script> &amp; é🙂'


def said(answer):
    return [(message["role"], message["content"]) for message in answer.messages]


def next_poll(page):
    page.clock.fast_forward(3000)


def test_the_policy_allows_only_the_page_itself(server):
    policy = server.ask("/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"} <= {*policy.split("; ")}
    assert "unsafe" not in policy


def test_the_message_box_has_the_focus_at_first(page):
    expect(page.locator("#message")).to_be_focused()


def test_all_text_stays_text(page, ask):
    answer = ask(HOSTILE)
    answer.say(reasoning=HOSTILE)
    answer.say(HOSTILE)
    expect(page.locator(".answer")).to_have_text(HOSTILE)
    expect(page.locator(".thinking")).to_be_hidden()
    page.get_by_text("Thinking").click()
    expect(page.locator(".thinking")).to_be_visible()
    answer.finish()
    for part in (".question", ".thinking", "#spoken"):
        expect(page.locator(part)).to_have_text(HOSTILE)
    ask("again").fail(Error(HOSTILE))
    expect(page.get_by_role("alert")).to_have_text(HOSTILE)
    expect(page.locator("h1")).to_have_text("<i>tiny</i>")
    assert page.evaluate("[document.querySelectorAll('img, i, p script').length, window.broken]") == [0, None]


def test_turns_options_and_a_new_chat(page, ask):
    page.fill("#message", "one")
    page.dispatch_event("#message", "keydown", {"key": "Enter", "isComposing": True})
    page.press("#message", "Shift+Enter")
    page.keyboard.type("two")
    first = ask()
    assert said(first) == [("user", "one\ntwo")]
    assert "temperature" not in first.options
    first.say("three")
    first.finish("length")
    expect(page.locator(".outcome")).to_contain_text("cut off")

    page.get_by_text("Options").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    second = ask("four")
    assert said(second) == [("system", "Be brief."), ("user", "one\ntwo"), ("assistant", "three"), ("user", "four")]
    assert second.options["temperature"] == 0

    page.get_by_role("button", name="New chat").click()
    until(lambda: second.cancelled)
    expect(page.locator("article")).to_have_count(0)
    expect(page.locator("#message")).to_have_value("")
    assert said(ask("five")) == [("system", "Be brief."), ("user", "five")]


def test_stop_cancels_the_work_and_keeps_what_came(page, ask):
    answer = ask("count")
    answer.say("1, 2")
    expect(page.locator(".answer")).to_have_text("1, 2")
    page.get_by_role("button", name="Stop").click()
    until(lambda: answer.cancelled)
    expect(page.locator(".outcome")).to_have_text("Stopped")
    expect(page.locator("#message")).to_be_focused()
    expect(page.get_by_role("alert")).to_be_empty()
    assert said(ask("go on")) == [("user", "count"), ("assistant", "1, 2"), ("user", "go on")]


def test_an_error_gives_the_message_back(page, ask):
    ask("hello").fail(Error("no room"))
    expect(page.get_by_role("alert")).to_have_text("no room")
    expect(page.locator("article")).to_have_count(0)

    answer = ask()
    answer.say("Hel")
    expect(page.locator(".answer")).to_have_text("Hel")
    expect(page.get_by_role("alert")).to_be_empty()
    page.fill("#message", "typed meanwhile")
    answer.fail(Error("device lost"))
    expect(page.get_by_role("alert")).to_have_text("device lost")
    expect(page.locator(".answer")).to_have_text("Hel")
    assert said(ask()) == [("user", "hello\n\ntyped meanwhile")]


@pytest.mark.parametrize("server", [{"api_keys": ["sésame"]}], indirect=True)
def test_it_asks_for_the_key(page, ask):
    field = page.get_by_label("API key")
    expect(field).to_be_focused()
    page.fill("#message", "hello")
    page.press("#message", "Enter")
    expect(page.locator("#message")).to_have_value("hello")
    field.fill("wrong")
    field.press("Enter")
    expect(page.locator("#trouble")).to_contain_text("did not accept")
    field.fill("sésame")
    field.press("Enter")
    expect(field).to_be_hidden()
    assert said(ask()) == [("user", "hello")]


def test_it_recovers_from_loading_and_from_no_connection(page, server, model):
    state = page.locator("#state")
    server.service.model = None
    next_poll(page)
    expect(state).to_have_text("Loading")
    page.route("**/stats", lambda route: route.abort())
    next_poll(page)
    expect(state).to_have_text("Unreachable")
    server.service.model = model
    page.unroute_all()
    next_poll(page)
    expect(state).to_have_text("Ready")
    expect(page.locator("#trouble")).to_be_empty()


def test_the_figures_are_live(page, ask, model, monkeypatch):
    expect(page.locator("#device")).to_contain_text("numpy:CPU")
    expect(page.locator("#resident")).to_contain_text("iB")
    expect(page.locator("#draft")).to_be_hidden()
    stats = model.stats()  # so that a counter which is renamed there fails here
    for group, changes in {
        "kv": {"used_blocks": 3, "total_blocks": 8, "cached_blocks": 2},
        "graph_cache": {"hits": 9, "misses": 1, "entries": 4},
        "pool": {"used_bytes": 2**20, "reserved_bytes": 2**31},
        "requests": {"running": 1, "waiting": 5},
    }.items():
        assert changes.keys() <= stats[group].keys()
        stats[group] |= changes
    monkeypatch.setattr(model, "stats", lambda timeout: stats | {"draft": {"drafted": 50, "accepted": 20}})

    answer = ask("hello")
    answer.say("a")
    expect(page.locator(".answer")).to_have_text("a")
    next_poll(page)
    answer.say("b")
    expect(page.locator("#rate")).to_contain_text("≈")
    answer.finish()
    for figure, texts in {
        "rate": ["12.5", "last answer"],
        "prefix": ["75%", "30 of 40 tokens"],
        "draft": ["40%", "of 50 tokens"],
        "kv": ["3 of 8", "2 cached"],
        "graphs": ["90%", "4 entries"],
        "pool": ["1.0 MiB", "2.00 GiB reserved"],
        "requests": ["1 running", "5 waiting"],
    }.items():
        expect(page.locator(f"#{figure} dd")).to_have_text(texts)
    expect(page.locator("#draft")).to_be_visible()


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


def test_it_works_behind_a_prefix_and_on_a_phone(page, server):
    def proxy(route):
        route.fulfill(response=route.fetch(url=server.url + (route.request.url.partition("/prefix")[2] or "/")))

    page.route(lambda url: "/prefix" in url, proxy)
    with page.expect_response(f"{server.url}/prefix/stats"):
        page.goto(f"{server.url}/prefix")
    page.set_viewport_size({"width": 320, "height": 600})
    expect(page.locator("#state")).to_have_text("Ready")
    for button in ("#new", "#send"):
        expect(page.locator(button)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
