"""Queues, disconnects, slow readers and a stuck engine. A gate holds the engine, so nothing depends on timing."""

import asyncio
import contextlib
import gc
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anyio
import pytest

from runtime_core import LLM, DeviceError, Error
from runtime_core.server import Service, Settings, responses
from tests.support.probe import Gate
from tests.support.servers import Reply, in_a_thread, read, until

ENDLESS = {"prompt": [5], "ignore_eos": True}
SHORT = ENDLESS | {"n_predict": 3}


@pytest.fixture
def serve(tiny, probe):
    with contextlib.ExitStack() as stack:

        def serve(max_sequences=64, **settings):
            llm = stack.enter_context(LLM(tiny, device="probe", max_sequences=max_sequences))
            return stack.enter_context(in_a_thread(llm, **settings))

        yield serve
        getattr(probe.before_run, "open", threading.Event()).set()


def live(server):
    return len(server.service._live)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_what_runs_and_what_waits(stream, serve, probe):
    server, probe.before_run = serve(max_sequences=1), (gate := Gate(step=3))
    connections = [server.send("/completion", ENDLESS | {"stream": stream, "n": 2}) for _ in range(2)]
    until(lambda: gate.reached.is_set() and live(server) == 4)
    for connection in connections:
        connection.close()
    until(lambda: not live(server))
    gate.open.set()
    stats = server.service.llm.stats()
    assert (len(probe.steps), stats["kv"]["used_blocks"], stats["requests"]) == (3, 0, {"running": 0, "waiting": 0})
    assert 'runtime_core_unfinished_total{cause="disconnect",model="model"} 2' in server.ask("/metrics").text


def test_choices_hold_their_places_while_they_are_prepared_and_a_disconnect_stops_that(serve, monkeypatch):
    def slow_submit(*prompt, **options):
        made.append(submit(*prompt, **options))
        time.sleep(0.1)
        return made[-1]

    server, made = serve(max_sequences=1, max_queue=127), []
    submit = server.service.llm.submit
    monkeypatch.setattr(server.service.llm, "submit", slow_submit)
    with contextlib.closing(server.send("/completion", SHORT | {"n": 128})):
        until(lambda: made)
        assert server.ask("/completion", SHORT).status == 429
    until(lambda: 'cause="disconnect"' in server.ask("/metrics").text)
    assert len(made) < 128


def test_a_full_queue_refuses_at_once_and_health_answers_during_a_step(serve, probe):
    server, probe.before_run = serve(max_sequences=1, max_queue=2), (gate := Gate(step=1))
    admitted = [server.send("/completion", SHORT) for _ in range(3)]
    until(lambda: live(server) == 3)
    refused = server.ask("/completion", SHORT | {"stream": True})
    assert (refused.status, refused.headers["Retry-After"], refused.json()["error"]["code"]) == (429, "1", "queue_full")
    assert server.ask("/health").json() == {"status": "ok"}
    gate.open.set()
    assert [read(connection).status for connection in admitted] == [200, 200, 200]
    assert server.ask("/completion", SHORT).status == 200


def test_a_reader_that_has_stalled_holds_no_place_and_loses_nothing(serve):
    server = serve(max_sequences=1, max_queue=0)
    stalled = server.send("/completion", ENDLESS | {"stream": True, "n_probs": 100, "n_predict": 200})  # 1.5 MB
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    until(lambda: server.service.llm.stats()["steps"]["count"] == 200)
    assert (live(server), server.ask("/completion", SHORT).status) == (1, 200)
    assert read(stalled).events()[-1]["tokens_predicted"] == 200


def test_one_that_stalls_for_too_long_is_told_so(serve, monkeypatch):
    async def send(message):
        if message.get("more_body"):
            await anyio.sleep_forever()
        sent.append(message)

    monkeypatch.setattr(responses, "READER_SECONDS", 0.01)
    sent, wording = [], mock.Mock(events=lambda index, chunk: [{}], encode=responses.encode_events)
    wording.reports_progress = False
    wording.failure_events = lambda failure: [failure.body()]
    answer = responses.GenerationResponse(serve().service, [[5]], {"max_tokens": 2}, wording, stream=True)
    anyio.run(answer, {}, anyio.sleep_forever, send)
    assert b"went unread" in sent[-1]["body"]


def test_the_counters_are_true_during_a_step(serve, probe):
    server, probe.before_run = serve(), (gate := Gate(step=1))
    first = server.send("/completion", SHORT)
    assert gate.reached.wait(100)
    second = server.send("/completion", SHORT)
    until(lambda: live(server) == 2)
    stats = server.ask("/stats").json()
    assert (stats["requests"], stats["kv"]["used_blocks"]) == ({"running": 1, "waiting": 1}, 1)
    assert 'runtime_core_requests_running{model="model"} 1' in server.ask("/metrics").text
    gate.open.set()
    assert [read(each).status for each in (first, second)] == [200, 200]
    until(lambda: server.ask("/stats").json()["requests"] == {"running": 0, "waiting": 0})


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_stream_reports_the_progress_of_its_prompt(path, tiny, probe):
    def progress(events):
        reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
        assert all("prompt_progress" in event for event in events[: len(reports)])
        return [(each["cache"], each["processed"], each["total"]) for each in reports]

    with LLM(tiny, device="probe", max_step_tokens=16, chat_template="{{ messages[0].content }}") as llm:
        text = "one two three four five " * 3
        total = len(prompt := llm.tokenize(text))
        body = {"prompt": prompt, "messages": [{"role": "user", "content": text}], "max_tokens": 2, "stream": True}
        with in_a_thread(llm) as server:
            probe.before_run = gate = Gate(step=1)
            with contextlib.closing(server.send(path, body | {"return_progress": True})) as connection:
                try:
                    response = connection.getresponse()
                    first = response.readline()  # while the first step is held
                finally:
                    gate.open.set()
                events = Reply(200, None, (first + response.read()).decode()).events()
            assert progress(events) == [(0, done, total) for done in (*range(0, total, 16), total)]
            again = server.ask(path, body | {"return_progress": True}).events()
            cached = next(event["timings"]["cache_n"] for event in again if "timings" in event)
            assert progress(again) == [(cached, cached, total), (cached, total, total)]
            assert cached
            assert progress(server.ask(path, body).events()) == []


def test_a_stuck_engine_fails_health_and_those_who_wait(serve, probe):
    server, probe.before_run = serve(stall_seconds=0.2), (gate := Gate(step=2))
    reply = server.ask("/completion", ENDLESS)
    assert (reply.status, "raise --stall-seconds" in reply.text) == (503, True)
    assert [server.ask(path).status for path in ("/health", "/v1/models")] == [503, 503]
    gate.open.set()
    until(lambda: server.ask("/health").status == 200)


@pytest.mark.parametrize(("step", "status"), [(1, 500), (4, 200)])
def test_a_device_fault_is_a_status_or_a_last_event_and_the_server_goes_on(step, status, serve, probe):
    def fail(_):
        if len(probe.steps) == step:
            assert step == 1 or begun.wait(30)
            raise DeviceError("it caught fire", remedy="let it cool")

    server, probe.before_run, begun = serve(), fail, threading.Event()
    with contextlib.closing(server.send("/v1/completions", ENDLESS | {"stream": True})) as connection:
        response = connection.getresponse()
        begun.set()
        assert response.status == status
        assert b'"error":{"message":"itcaughtfire;' in response.read().replace(b" ", b"").split()[-1]
    assert server.ask("/completion", SHORT).status == 200


def test_health_tells_of_a_model_that_is_loading_and_of_one_that_has_stopped(tiny):
    with in_a_thread(None) as server:
        assert "loading" in server.ask("/health").json()["error"]["message"]
        assert [server.ask(path).status for path in ("/", "/metrics")] == [200, 200]
        with LLM(tiny, device="numpy") as server.service.model:
            assert server.ask("/health").status == 200
        assert [reply.status for reply in (server.ask("/health"), server.ask("/completion", SHORT))] == [503, 503]


def test_two_hundred_clients_get_their_own_answers_or_a_refusal_and_nothing_is_kept(serve, alone, monkeypatch):
    def noted_submit(*prompt, **options):
        request = submit(*prompt, **options)
        made.append(weakref.ref(request))
        return request

    def no_request_is_alive():
        """Only this server's count, since other tests of the process may still hold theirs."""
        gc.collect()
        return not any(reference() for reference in made)

    def ask(token):
        reply = server.ask("/completion", {"prompt": [token], "n_predict": 8, "stream": token % 2 == 0})
        if reply.status == 429:
            return None
        assert reply.status == 200, reply.text
        return "".join(each["content"] for each in ([reply.json()] if token % 2 else reply.events()))

    server, tokens = serve(max_sequences=16, max_queue=40), range(3, 203)
    submit, made = server.service.llm.submit, []
    monkeypatch.setattr(server.service.llm, "submit", noted_submit)
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 1000)  # a busy machine would get comments among the events
    expected = [result.text for result in alone.generate_batch([[token] for token in tokens], max_tokens=8)]
    with ThreadPoolExecutor(200) as clients:
        texts = list(clients.map(ask, tokens))
    assert [text for text, right in zip(texts, expected, strict=True) if text not in (None, right)] == []
    assert sum(text is not None for text in texts) == len(made) >= 56
    until(no_request_is_alive, seconds=20)


def test_other_work_takes_a_place_in_the_queue_and_ends_with_a_drain(alone):
    async def main():
        assert await service.compute(divmod, 7, 2) == (3, 1)
        held = [asyncio.create_task(service.compute(done.wait, 30)) for _ in range(alone.max_sequences)]
        await asyncio.sleep(0)
        with pytest.raises(Error, match="queue of 64 answers is full"):
            await service.compute(int)
        service.drain(0)
        assert all("shut down" in str(error) for error in await asyncio.gather(*held, return_exceptions=True))
        done.set()

    service, done = Service(alone, Settings(max_queue=0)), threading.Event()
    asyncio.run(main())
