"""Chromium before the real server. The model is tiny, and a test writes its answers piece by piece."""

import queue
import shutil

import pytest

from runtime_core import LLM, Chunk, Reply, Request, Result
from runtime_core.testing.tiny import write_tiny_model
from tests.support.servers import in_a_thread

PATIENCE_SECONDS = 60  # only a failing test waits so long
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_REPORT_VIOLATIONS = "addEventListener('securitypolicyviolation', (event) => console.error(event.violatedDirective))"


class Answer:
    def __init__(self, messages, options):
        self.messages, self.options, self.cancelled = messages, options, False
        self.request = Request(lambda: setattr(self, "cancelled", True), prompt_tokens=40)

    def say(self, content="", reasoning=""):
        reply = Reply(content=content, reasoning=reasoning)
        self.request._publish(Chunk(text=reasoning + content, token_ids=[0], reply=reply))

    @property
    def said(self):
        return [(message["role"], message["content"]) for message in self.messages]

    def read(self, processed, time_ms=0):
        self.request._publish({"total": 40, "cache": 10, "processed": processed, "time_ms": time_ms})

    def finish(self, reason="stop", **more):
        timings = {"cache_n": 30, "prompt_n": 10, "prompt_ms": 1, "predicted_n": 6, "predicted_ms": 400}
        timings |= {"predicted_per_token_ms": 80, "predicted_per_second": 12.5, **more}
        result = Result(text="", token_ids=[], finish_reason=reason, timings=timings)
        self.request._publish(Chunk(text="", token_ids=[], finish_reason=reason), result)

    def fail(self, error):
        self.request._publish(error, error)


@pytest.fixture(scope="package")  # playwright runs an event loop in this thread, which other tests must not meet
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the page's tests need playwright")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the page's tests need chromium on PATH")
    playwright.expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", *_OFFLINE])


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("page") / "tiny.gguf", width=64)
    with LLM(path, device="numpy", threads=1) as llm:
        yield llm


@pytest.fixture
def server(model, request):
    with in_a_thread(model, name="<i>tiny</i>", **getattr(request, "param", {})) as running:
        yield running


@pytest.fixture(scope="package")
def tab(browser):
    """One for all tests, since each would start a process."""
    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE_SECONDS)
        context.add_init_script(_REPORT_VIOLATIONS)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.clock.install()  # it runs as usual, and a test can skip ahead
        yield context.new_page()


@pytest.fixture
def visit(tab):
    """Opens a server's page. Every test also shows that it asks only its own routes, and causes no complaint."""
    origins, urls, complaints = [], [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "console": lambda message: complaints.append(message.text),
        "weberror": lambda error: complaints.append(str(error.error)),
    }
    for event, listener in listeners.items():
        tab.context.on(event, listener)

    def visit(server):
        origins.append(server.url)
        tab.goto(server.url)
        tab.locator("#message:enabled").wait_for()
        return tab

    yield visit
    for other in tab.context.pages[1:]:
        other.close()
    tab.goto("about:blank")
    tab.unroute_all(behavior="ignoreErrors")
    for event, listener in listeners.items():
        tab.context.remove_listener(event, listener)
    devtools = tab.context.new_cdp_session(tab)
    devtools.send("Storage.clearDataForOrigin", {"origin": origins[0], "storageTypes": "all"})  # a port may come again
    devtools.detach()
    paths = {url.removeprefix(origins[0]).removeprefix("/prefix").partition("?")[0] for url in urls}
    assert paths <= {"", "/", "/stats", "/page/models", "/page/markdown", "/v1/chat/completions"}
    assert [text for text in complaints if not text.startswith("Failed to load resource")] == []  # as for any 4xx


@pytest.fixture
def page(server, visit):
    return visit(server)


class Asker:
    """Stands in for `LLM.submit`, and hands the test each answer to write."""

    def __init__(self, page):
        self._page = page
        self._answers = queue.SimpleQueue()

    def submit(self, messages, **options):
        self._answers.put(answer := Answer(messages, options))
        return answer.request

    def next(self):
        return self._answers.get(timeout=PATIENCE_SECONDS)

    def __call__(self, text=None, page=None):
        """Send that text, or what is in the box."""
        page = page or self._page
        page.locator("#send:enabled").wait_for()
        if text:
            page.fill("#message", text)
        page.press("#message", "Enter")
        return self.next()

    def by(self, label):
        """Press the last button with that label."""
        self._page.get_by_role("button", name=label, exact=True).last.click()
        return self.next()

    def turn(self, question, text, page=None):
        answer = self(question, page)
        answer.say(text)
        answer.finish()
        (page or self._page).locator("body:has(#send:enabled):not(:has(.answering))").wait_for()
        return answer


@pytest.fixture
def ask(tab, model, monkeypatch):
    asker = Asker(tab)
    monkeypatch.setattr(model, "submit", asker.submit)
    return asker
