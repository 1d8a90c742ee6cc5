"""Several models in one server. Gates hold loads and steps, so nothing depends on timing."""

import contextlib
import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from numpy.testing import assert_allclose
from prometheus_client.parser import text_string_to_metric_families

from runtime_core import LLM, ClosedError, OptionError, OutOfMemory, inspect
from runtime_core.backend import DeviceKind
from runtime_core.cli import main
from runtime_core.server import Models, loader, models, models_in
from runtime_core.testing import write_tiny_model
from tests.support.embedders import TEXTS, save_backbone
from tests.support.probe import Gate, Probe, as_plugin
from tests.support.servers import in_a_process, read, until, with_models
from tests.support.sweeps import sweep

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
CARD_BYTES = 13 * 2**20  # room for two of the models
ASK = {"prompt": "abc", "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    return {name: write_tiny_model(folder / f"{name}.gguf", seed=seed, width=64) for seed, name in enumerate("abc")}


@pytest.fixture(scope="module")
def expected(sources):
    return texts_alone(sources, "numpy")


def texts_alone(sources, device):
    texts = {}
    for name, path in sources.items():
        with LLM(path, device=device, threads=1) as llm:
            texts[name] = llm.generate(**ASK).text
    assert len({*texts.values()}) == 3
    return texts


@pytest.fixture
def loading(monkeypatch):
    """Holds the load of the model b until the test opens the gate."""

    def held(source, **options):
        if source.stem == "b":
            gate(None)
        return LLM(source, **options)

    gate, held.__signature__ = Gate(step=1), loader.inspect.signature(LLM)
    monkeypatch.setattr(loader, "LLM", held)
    yield gate
    gate.open.set()


def answer(server, name):
    reply = server.ask("/v1/completions", ASK | {"model": name})
    assert (reply.status, reply.json().get("model")) == (200, name), reply.text
    return reply.json()["choices"][0]["text"]


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.ask("/v1/models").json()["data"]}


def loaded(server):
    return "".join(name for name, state in states(server).items() if state == "loaded")


def users(server, name):
    return getattr(server.service._open.get(name), "users", 0)


def metric(server, name):
    families = text_string_to_metric_families(server.ask("/metrics").text)
    samples = [each for family in families for each in family.samples if each.name == f"runtime_core_{name}"]
    return {sample.labels["model"]: sample.value for sample in samples}


def hold(server, name, monkeypatch):
    """Begin a stream, and hold its model's engine in the second step."""
    answer(server, name)
    scheduler = server.service.services[name].llm._worker.post(lambda engine: engine.scheduler).result()
    gate, run = Gate(step=2), scheduler.run
    monkeypatch.setattr(scheduler, "run", lambda step: gate(step) or run(step))
    connection = server.send("/completion", ASK | {"model": name, "stream": True})
    assert gate.reached.wait(30)

    def finish():
        gate.open.set()
        return "".join(event["content"] for event in read(connection).events())

    return finish


def test_the_least_recently_used_model_makes_room_and_metrics_outlast_it(sources, expected):
    with with_models(sources, models_max=2) as server:
        assert (states(server), server.ask("/health").status) == (dict.fromkeys("abc", "unloaded"), 200)
        for name, then in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            assert server.ask("/stats?model=b").json()["model"] == "b"  # which is no use of it
            assert (answer(server, name), loaded(server)) == (expected[name], then)
        assert metric(server, "answers_total") == {"a": 2, "b": 2, "c": 1}
        assert metric(server, "model_loads_total") == {"a": 1, "b": 2, "c": 1}
        assert metric(server, "model_loaded") == {"a": 0, "b": 1, "c": 1}
        assert metric(server, "steps_count_total") == {"b": 6, "c": 6}
        llm = server.service.services["c"].llm
    with pytest.raises(ClosedError):
        llm.busy_seconds()


def test_every_route_goes_by_the_name_and_no_name_is_a_path(sources):
    chat = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 2}
    bodies = dict.fromkeys(["/v1/chat/completions", "/v3/chat/completions", "/v1/messages"], chat)
    bodies |= {"/v1/responses": {"input": "abc", "max_output_tokens": 2}, "/completion": ASK}
    unnamed = {"/tokenize": {}, "/detokenize": {}, "/apply-template": chat, "/v1/messages/count_tokens": chat}
    with with_models({name: sources[name] for name in "ab"}, {"chat_template": TEMPLATE}) as server:
        for path, body in (bodies | unnamed).items():
            reply = server.ask(path, body | {"model": "b"})
            assert (reply.status, reply.json().get("model")) == (200, "b" if path in bodies else None)
            for name in (str(sources["c"]), "../c.gguf", "c"):
                refused = server.ask(path, body | {"model": name})
                assert (refused.status, refused.json()["error"]["code"]) == (404, "model_not_found")
                assert "use one of a, b" in refused.text
            assert [server.ask(path, each).status for each in (body, body | {"model": [1]}, [])] == [400] * 3
        assert server.ask("/props?model=b:latest").json()["model_alias"] == "b"
        assert [server.ask(path).status for path in ("/props", "/v1/models/c", "/stats?model=c")] == [400, 404, 404]
        assert loaded(server) == "b"
        first = server.ask("/v1/responses", bodies["/v1/responses"] | {"model": "b"}).json()
        assert server.ask(f"/v1/responses/{first['id']}").json() == first
        later = bodies["/v1/responses"] | {"model": "a", "previous_response_id": first["id"]}
        assert server.ask("/v1/responses", later).json()["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    with with_models({"a": sources["a"]}) as server:
        assert server.ask("/completion", ASK | {"model": "any"}).json()["model"] == "a"


def test_others_answer_during_a_load_which_its_requests_share(sources, expected, loading):
    with with_models(sources, {"max_sequences": 1}, max_queue=2) as server:
        answer(server, "a")
        waiting = [server.send("/completion", ASK | {"model": "b"}) for _ in range(3)]
        until(lambda: loading.reached.is_set() and users(server, "b") == 3)
        assert (answer(server, "a"), states(server)["b"]) == (expected["a"], "loading")
        assert server.ask("/completion", ASK | {"model": "b"}).status == 429
        waiting.pop().close()
        with contextlib.closing(server.send("/completion", ASK | {"model": "c"})):
            until(lambda: users(server, "c"))
        until(lambda: (users(server, "b"), users(server, "c")) == (2, 0))
        loading.open.set()
        assert [read(each).json()["content"] for each in waiting] == [expected["b"]] * 2
        assert metric(server, "model_loads_total") == {"a": 1, "b": 1, "c": 0}


def test_a_drain_refuses_those_who_wait_for_a_load(sources, loading):
    with with_models(sources) as server:
        waiting = server.send("/completion", ASK | {"model": "b"})
        assert loading.reached.wait(30)
        server.service.drain(100)
        assert [read(waiting).status, server.ask("/health").status] == [503, 503]
        loading.open.set()
    assert server.service.services["b"].has_stopped


def test_a_busy_model_stays_and_an_idle_one_goes(sources, expected, monkeypatch):
    with with_models(sources, models_max=2) as server:
        finish = hold(server, "a", monkeypatch)
        assert [answer(server, name) for name in "bc"] == [expected["b"], expected["c"]]
        assert (loaded(server), finish()) == ("ac", expected["a"])


def test_a_model_that_is_never_idle_gives_way_and_loses_no_request(sources, expected, monkeypatch):
    monkeypatch.setattr(models, "PATIENCE_SECONDS", 0.01)
    with with_models(sources, models_max=1) as server:
        finish = hold(server, "a", monkeypatch)
        other = server.send("/completion", ASK | {"model": "b"})
        until(lambda: "a" not in server.service._open)
        later = server.send("/completion", ASK | {"model": "a"})
        until(lambda: users(server, "a"))
        assert (loaded(server), finish()) == ("a", expected["a"])
        assert [read(each).json()["content"] for each in (other, later)] == [expected["b"], expected["a"]]
        assert metric(server, "model_loads_total") == {"a": 2, "b": 1, "c": 0}


def test_an_idle_model_is_unloaded_and_a_stopped_one_is_loaded_again(sources, expected, monkeypatch):
    with with_models(sources, idle_seconds=1000) as server:
        finish = hold(server, "a", monkeypatch)
        answer(server, "b")
        server.service.services["b"].llm.close()
        assert (server.ask("/health").status, answer(server, "b")) == (200, expected["b"])
        for stay in server.service._open.values():
            stay.keep = 0.01
        answer(server, "b")
        until(lambda: loaded(server) == "a")
        assert finish() == expected["a"]
        until(lambda: not loaded(server))
    with with_models(sources, idle_seconds=0.01) as server:
        answer(server, "a")
        until(lambda: not loaded(server))


def test_a_damaged_model_harms_no_other_and_loads_once_it_is_mended(sources, expected, tmp_path, monkeypatch):
    (damaged := tmp_path / "b.gguf").write_bytes(sources["b"].read_bytes()[:-999])
    with with_models(sources | {"b": damaged}, models_max=1) as server:
        answer(server, "a")
        for _ in range(2):
            reply = server.ask("/completion", ASK | {"model": "b"})
            assert (reply.status, reply.json()["error"]["code"]) == (500, "model_load_failed")
            assert str(tmp_path) not in reply.text
        assert states(server) == {"a": "loaded", "b": "failed", "c": "unloaded"}
        assert (server.ask("/health").status, metric(server, "model_load_failures_total")["b"]) == (200, 1)
        shutil.copy(sources["b"], damaged)
        monkeypatch.setattr(models, "RETRY_SECONDS", 0)
        assert answer(server, "b") == expected["b"]


def test_a_failure_shows_no_path_however_it_was_spelt(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with with_models({"x": "~/gone.gguf", "y": "e"}) as server:
        messages = [server.ask("/completion", ASK | {"model": name}).json()["error"]["message"] for name in "xy"]
    assert [text.partition(";")[0] for text in messages] == [
        "x failed to load: x does not exist",
        "y failed to load: e does not exist",
    ]


def test_a_failure_shows_no_folder_that_a_name_led_to(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(folder := tmp_path / "my models"))
    folder.mkdir()
    (folder / "broken-Q4_0.gguf").write_bytes(b"GGUF")
    with with_models({"x": "llama.cpp:broken-Q4_0"}) as server:
        message = server.ask("/completion", ASK | {"model": "x"}).json()["error"]["message"]
    assert message.startswith("x failed to load: broken-Q4_0.gguf is ")


def test_a_load_that_runs_out_of_memory_is_tried_again_with_fewer_models(sources, expected, monkeypatch):
    def cramped(source, **options):
        if source.stem == "c" or any(service.model for service in server.service.services.values()):
            raise OutOfMemory("the device is full", remedy="free memory")
        return LLM(source, **options)

    with with_models(sources) as server:
        monkeypatch.setattr(loader, "LLM", cramped)
        assert [answer(server, name) for name in "ab"] == [expected["a"], expected["b"]]
        assert server.ask("/completion", ASK | {"model": "c"}).status == 503


@pytest.mark.parametrize(
    ("rounds", "device"), sweep([(8, "numpy"), (200, "numpy"), (200, "cpu")], usually=[(8, "numpy")])
)
def test_rounds_of_loading_under_mixed_traffic_lose_nothing_and_keep_nothing(rounds, device, sources, tmp_path):
    def client(number):
        name, kind = "abc"[number % 3], number // 3
        if kind == 0:
            assert answer(server, name) == expected[name]
        elif kind == 1:
            events = server.ask("/completion", ASK | {"model": name, "stream": True}).events()
            assert "".join(event["content"] for event in events) == expected[name]
        elif kind == 2:
            server.send("/completion", ASK | {"model": name, "stream": True, "max_tokens": 900}).close()
        elif kind == 3:
            assert server.ask("/tokenize", {"model": name, "content": "ab"}).status == 200
        else:  # the second of these also asks to unload the model afterwards
            body = {"model": "embedder", "input": TEXTS, "keep_alive": 0 if number % 2 else None}
            assert_allclose(server.ask("/api/embed", body).json()["embeddings"], vectors, atol=1e-5)

    def held_after(count):
        for _ in range(count):
            list(clients.map(client, range(14)))
        until(lambda: not any(stay.users for stay in [*server.service._open.values()]))
        assert [answer(server, name) for name in "ab"] == [expected["a"], expected["b"]]
        until(lambda: len(process.net_connections()) <= sockets)
        gc.collect()
        return (
            sum(type(each) is LLM for each in gc.get_objects()),
            sum(thread.name.startswith("runtime-core") for thread in threading.enumerate()),
            process.num_fds() if psutil.POSIX else process.num_handles(),
            process.num_threads(),
            process.memory_info().rss,
        )

    if device == "cpu":
        pytest.importorskip("runtime_core_cpu")
    process, options, embedder = psutil.Process(), {"device": device}, save_backbone(tmp_path, "bert")
    expected = texts_alone(sources, device)
    with LLM(embedder, device=device, threads=1) as llm:
        vectors = llm.embed(TEXTS)
    with (
        with_models(sources | {"embedder": embedder}, options, models_max=2) as server,
        ThreadPoolExecutor(14) as clients,
    ):
        sockets = len(process.net_connections())
        *before, threads, memory = held_after(rounds // 4)
        *after, later_threads, later_memory = held_after(rounds)
        assert sum(metric(server, "model_loads_total").values()) > rounds
        assert after == before
        assert later_threads <= threads + 14  # idle ones in the pools, which never outnumber the clients
        assert later_memory < memory + 2**24


def test_a_folder_gives_each_model_a_name(tmp_path):
    files = ["one.gguf", "mmproj-one.gguf", "big-00001-of-00002.gguf", "big-00002-of-00002.gguf", ".hidden.gguf"]
    files += ["hf/config.json", "seeing/x.gguf", "seeing/mmproj.gguf", "repo/q4.gguf", "repo/q8.gguf", "notes/a.txt"]
    files += ["owner/studio/m.gguf", "types/config.json", "types/Q4/m-00001-of-00001.gguf", "odd.gguf/m.gguf"]
    files += ["hf/model.safetensors", "hf/1_Pooling/config.json", "too/deep/down/m.gguf"]
    for file in map(tmp_path.joinpath, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    found = {name: path.relative_to(tmp_path).as_posix() for name, path in models_in(tmp_path).items()}
    assert found == {
        "big": "big-00001-of-00002.gguf",
        "hf": "hf",
        "one": "one.gguf",
        "seeing": "seeing",
        "repo/q4": "repo/q4.gguf",
        "repo/q8": "repo/q8.gguf",
        **{name: name for name in ("owner/studio", "types/Q4", "odd.gguf")},
    }
    (tmp_path / "hf.gguf").touch()
    for folder, message in (("", "both be named hf"), ("hf", "itself"), ("notes", "no model"), ("no", "cannot read")):
        with pytest.raises(OptionError, match=message):
            models_in(tmp_path / folder)


def test_the_command_serves_a_folder_and_named_models(sources, expected):
    flags = ("--models-dir", sources["a"].parent, "--models-max", 1, "--device", "numpy", "-t", 1)
    with in_a_process(f"first={sources['c']}", *flags) as server:
        assert list(states(server)) == ["first", "a", "b", "c"]
        assert [answer(server, "first"), answer(server, "b"), loaded(server)] == [expected["c"], expected["b"], "b"]
        assert server.ask("/stats").json()["models"]["first"] == "unloaded"
    assert server.process.returncode == 0


def test_slips_are_refused_before_the_port_opens(sources, capsys):
    a, b = str(sources["a"]), str(sources["b"])
    for arguments, message in (
        ([], "give a model"),
        ([a, "absent.gguf"], "absent.gguf does not exist"),
        ([a, f"a={b}"], "both named a"),
        ([a, b, "--alias", "x"], "it is for one model"),
        ([a, b, "--draft", a], "draft is for one model"),
        ([a, "--models-max", "-1"], "models_max is -1"),
        ([a, "--idle-seconds", "0"], "idle_seconds is 0"),
    ):
        assert main(["serve", *arguments, "--port", "0"]) != 0
        assert message in capsys.readouterr().err
    with pytest.raises(OptionError, match="did you mean 'ctx_size'"):
        Models(sources, {"ctx_siz": 5})
    with pytest.raises(OptionError, match="the model a is None"):
        Models({"a": None})


@pytest.fixture
def card(install_plugin):
    """Installs a GPU with so many free bytes. Like any device, it cannot tell what a model will come to need."""

    def card(free_bytes):
        install_plugin("card", **as_plugin(Probe, kind=DeviceKind.DISCRETE, automatic=True, free_bytes=free_bytes))

    return card


def test_a_model_leases_what_it_has_yet_to_take_until_it_closes(sources, card):
    def room():
        return inspect(sources["b"], device="card", ctx_size=10**6)["largest_context"]

    card(2**24)
    whole = room()
    with LLM(sources["a"], device="card", max_step_tokens=16) as first:
        beside = room()
        assert whole - 2 * first.ctx_size < beside < whole - first.ctx_size + 16
        with pytest.raises(OptionError, match="can hold"):
            LLM(sources["b"], device="card", ctx_size=whole - 600)
        first.generate("a" * 1000, max_tokens=1)
        assert room() > whole - 256  # that KV is allocated now, so a real device would count it
    assert room() == whole
    LLM(sources["b"], device="card", ctx_size=whole - 600).close()


@pytest.mark.parametrize("device", ["card", "auto"])
def test_the_budget_unloads_a_model_before_another_would_shrink_or_spill(device, sources, expected, card):
    card(CARD_BYTES)
    with with_models(sources, {"device": device}, models_max=0) as server:
        for name, then in zip("abc", ["a", "ab", "bc"], strict=True):
            assert (answer(server, name), loaded(server)) == (expected[name], then)
            llm = server.service.services[name].llm
            assert (llm.device, llm.ctx_size) == ("card:CPU", 1024)


def test_a_model_larger_than_all_memory_unloads_no_other(sources, card, tmp_path, monkeypatch):
    card(CARD_BYTES)
    large = write_tiny_model(tmp_path / "large.gguf", width=1024, types=("F16",))
    machine = {"plugins": [{"devices": [{"kind": kind, "total_bytes": 2**20}]} for kind in ("cpu", "discrete")]}
    monkeypatch.setattr("runtime_core.devices", lambda: machine)
    with with_models({"a": sources["a"], "large": large}, {"device": "card"}) as server:
        answer(server, "a")
        reply = server.ask("/completion", ASK | {"model": "large"})
        assert (reply.status, "have 2,097,152" in reply.text, loaded(server)) == (503, True, "a")


def test_kv_grows_within_its_own_lease_and_never_into_anothers(sources, card, monkeypatch):
    card(2**24)
    with LLM(sources["a"], device="card", max_step_tokens=16) as small, LLM(sources["b"], device="card") as large:
        for llm in (small, large):
            pool = llm._worker.post(lambda engine: engine.scheduler.devices[0].pool).result()
            monkeypatch.setattr(pool.allocator, "free_bytes", lambda: 2**20)  # less than the large one has leased
        prompts = [letter * 1000 for letter in "cdef"]
        small.generate_batch(prompts, max_tokens=1)
        beside = small.stats()["kv"]["total_blocks"]
        large.close()
        small.generate_batch(prompts, max_tokens=1, cache_prompt=False)
        assert 1000 <= 16 * beside < 2000 < 16 * small.stats()["kv"]["total_blocks"]
