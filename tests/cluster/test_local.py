"""`serve --replicas 2` on a Ray instance of its own. It is started once, and the last test ends it."""

import contextlib

import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime_core import LLM
from tests.cluster.support import (
    ENDLESS,
    KEY,
    NO_RAY,
    Keyed,
    addresses_off_loopback,
    family,
    is_gone,
    last_event,
)
from tests.support.servers import in_a_process, read, until

pytest.importorskip("ray.serve", reason=NO_RAY)

from runtime_core.server.cluster.affinity import SLACK

PLACES = SLACK + 2  # in each replica


@pytest.fixture(scope="module")
def server(site):
    flags = ["--replicas", 2, "--device", "paced", "--api-key", KEY, "--max-body-bytes", 5000, "--drain-seconds", 8]
    with in_a_process(site.model, *flags, "-np", PLACES, "--max-queue", 0, env=site.env) as started:
        yield Keyed(**vars(started))


def samples(server, name):
    families = text_string_to_metric_families(server.ask("/metrics").text)
    return [sample for each in families for sample in each.samples if sample.name == f"runtime_core_{name}"]


def test_answers_are_the_models_own_streamed_or_not(server, site):
    body = {"prompt": "abc", "max_tokens": 20, "temperature": 0}
    with LLM(site.model, device="numpy") as llm:
        expected = llm.generate(**body).text
    *events, last = server.ask("/v1/completions", body | {"stream": True}).events()
    assert ("".join(event["choices"][0]["text"] for event in events), last) == (expected, "[DONE]")
    assert server.ask("/completion", body).json()["content"] == expected != ""
    assert server.ask("/v1/models").json()["data"][0]["id"] == "tiny.gguf"


def test_refusals_have_openais_form(server):
    replies = [
        server.ask("/v1/completions", {"prompt": "a"}, Authorization="Bearer wrong"),
        server.ask("/stats", Authorization=""),
        server.ask("/v1/completions", {"prompt": "a"}, Origin="http://elsewhere.example"),
        server.ask("/v1/completions", {"prompt": "a" * 5000}),
        server.ask("/v1/completions", {"prompt": "a" * 2000, "stream": True}),
        server.ask("/v1/completions", []),
        server.ask("/nowhere"),
    ]
    assert [reply.status for reply in replies] == [401, 401, 403, 413, 400, 400, 404]
    assert all(reply.json()["error"]["message"] for reply in replies)
    assert [server.ask(path, Authorization="").status for path in ("/health", "/")] == [200, 200]


def test_the_chat_pages_routes_answer(server):
    assert [entry["task"] for entry in server.ask("/page/models").json()] == ["generate"]
    assert server.ask("/page/markdown", {"text": "a"}).json()["blocks"] == [["p", {}, "a"]]


def test_prompts_return_to_the_replica_that_has_their_beginning(server):
    def cached(prompt):
        return server.ask("/completion", {"prompt": prompt, "max_tokens": 1}).json()["timings"]["cache_n"]

    assert [cached(letter * 160) for letter in "cdef"] == [0] * 4
    assert [cached(letter * 160 + "?") for letter in "dcef"] == [160] * 4
    assert [own["kv"]["cached_blocks"] >= 20 for own in server.replicas().values()] == [True, True]


def test_the_counters_cover_both_replicas(server):
    server.ask("/completion", {"prompt": "a", "max_tokens": 1})
    stats = server.ask("/stats").json()
    steps = {name: own["steps"]["count"] for name, own in stats["replicas"].items()}
    assert (len(steps), stats["steps"]["count"], stats["ctx_size"]) == (2, sum(steps.values()), 1024)
    assert {each.labels["replica"]: each.value for each in samples(server, "steps_count_total")} == steps
    assert [each.value for each in samples(server, "replicas")] == [2]


def test_one_prefix_spills_over_until_all_is_full_and_leaving_cancels(server, site):
    with site.steps("slow"):
        with contextlib.ExitStack() as clients:
            for _ in range(SLACK + 1):
                clients.enter_context(server.begin("g" * 160))
            server.wait_for_loads(SLACK, 1)
            for _ in range(2 * PLACES - SLACK - 2):
                clients.enter_context(server.begin("g" * 160))
            clients.callback(server.send("/completion", {"prompt": "g" * 160} | ENDLESS).close)
            server.wait_for_loads(PLACES, PLACES)
            refused = server.ask("/completion", {"prompt": "g" * 160})
            assert (refused.status, refused.json()["error"]["code"]) == (429, "queue_full")
        server.wait_for_loads(0, 0)
    left = [each.value for each in samples(server, "unfinished_total") if each.labels["cause"] == "disconnect"]
    assert left == [PLACES, PLACES]


def test_a_killed_replica_fails_only_its_own_requests_and_is_replaced(server, site):
    with site.steps("slow"):
        lost_stream = server.begin("h" * 160)
        lost_whole = server.send("/v1/completions", {"prompt": "h" * 160} | ENDLESS)
        server.wait_for_loads(2, 0)
        spared = server.begin("i" * 160)
        victim, survivor = server.wait_for_loads(2, 1)
        {process.pid: process for process in family(server.process.pid)}[victim].kill()

        assert last_event(lost_stream)["error"]["code"] == "replica_lost"
        reply = read(lost_whole)
        assert (reply.status, reply.headers["Retry-After"], reply.json()["error"]["code"]) == (503, "1", "replica_lost")
        assert server.ask("/completion", {"prompt": "h" * 160, "max_tokens": 1}).status == 200
        assert server.ask("/health").status == 200
    assert last_event(spared) == "[DONE]"
    pids = server.wait_for_loads(0, 0)
    assert (survivor in pids, victim in pids) == (True, False)
    assert [each.value for each in samples(server, "relay_failures_total")] == [2]


def test_every_socket_is_on_loopback_and_nothing_reports(server):
    assert addresses_off_loopback(server.process.pid) == []
    commands = [" ".join(process.cmdline()) for process in family(server.process.pid) if not is_gone(process)]
    assert sum("ServeReplica" in command for command in commands) == 2
    assert not any("dashboard.py" in command for command in commands)  # where Ray's usage reports come from


def test_sigterm_drains_and_leaves_no_process_and_no_key(server, site):
    processes = family(server.process.pid)
    with site.steps("slow"):
        endless, short = server.begin("j"), server.begin("k", max_tokens=10)
        server.process.terminate()
        assert last_event(short) == "[DONE]"
        assert "shut down before" in last_event(endless)["error"]["message"]
    assert server.process.wait(60) == 0
    until(lambda: all(map(is_gone, processes)))
    logs = [server.log, *(path for path in site.folder.glob("ray/session_2*/logs/**/*") if path.is_file())]
    assert len(logs) > 10
    assert [path for path in logs if KEY.encode() in path.read_bytes()] == []
    assert "Traceback" not in server.log.read_text()
