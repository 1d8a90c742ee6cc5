"""Experts apart from their layers: by `cpu_moe`, by `auto`, and from a file that memory cannot hold."""

import json
import re
import shutil

import numpy as np
import pytest

from runtime_core import LLM, DeviceError, OptionError, OutOfMemory, inspect
from runtime_core.backend import GraphCache, host
from runtime_core.graph import Weight, ops
from tests.support.convert import quantised, write_gguf
from tests.support.families import MIXTURES
from tests.support.fixtures import BACKENDS, EXACT
from tests.support.probe import Probe
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import edit_json, random_tokens, save_tiny
from tests.test_cli import command  # noqa: F401
from tests.test_placement import card, cpu  # noqa: F401

# ruff: noqa: F811

TOKENS = random_tokens(60)
SMALL = {"ctx_size": 80, "max_step_tokens": 4}
EXPERTS = 4 * 16 * 3 * 96 * 64  # one layer's
OTHERS = 800_000  # all the other weights, KV and scratch, and a little more


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    settings = MIXTURES["Mixtral"] | {"num_local_experts": 16, "num_hidden_layers": 4}
    return save_tiny(tmp_path_factory.mktemp("mixtral"), **settings)


@pytest.fixture(scope="module")
def expected(mixtral):
    return reference_logits(load_reference(mixtral), TOKENS)


def expert_layers(llm, device):
    """The layers whose experts were loaded on the device."""
    runners = llm._worker.post(lambda engine: engine.scheduler.runners).result()
    nodes = [node for runner in runners if runner.device.name == device for node in runner.graph.find(ops.Experts)]
    return [int(node.name.split(".")[2]) for node in nodes]


@pytest.mark.skipif(not {"cpu", "openvino"} <= set(BACKENDS), reason="it needs the plugins cpu and openvino")
@pytest.mark.parametrize(("cpu_moe", "layers", "shapes"), [(True, 4, "dynamic"), (1, 1, "static")])
def test_attention_on_openvino_and_experts_on_cpu(cpu_moe, layers, shapes, mixtral, expected):
    options = {"activations": "f32", "kv_type": "f32", "shapes": shapes}
    settings = {"ctx_size": 80, "max_step_tokens": 25, "backend_options": options}
    with LLM(mixtral, device="openvino:CPU", cpu_moe=cpu_moe, **settings) as llm:
        assert expert_layers(llm, "cpu:CPU") == list(range(layers))
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=5e-4)
        results = llm.generate_batch([TOKENS[:50], TOKENS[:7]], max_tokens=1)  # some steps select no row
    assert [result.token_ids for result in results] == [[expected[49].argmax()], [expected[6].argmax()]]


@pytest.mark.parametrize(("cpu_moe", "layers"), [(True, 4), (3, 3), (99, 4), (0, 0), (False, 0)])
def test_cpu_moe_takes_the_first_layers_experts(cpu_moe, layers, mixtral, expected, card, cpu, caplog):
    card()
    with LLM(mixtral, cpu_moe=cpu_moe) as llm:
        assert llm.device == "card:0" + (f" with the experts of {layers} layers on {cpu}" if layers else "")
        assert (expert_layers(llm, cpu), expert_layers(llm, "card:0")) == ([*range(layers)], [*range(layers, 4)])
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=1e-3)
    assert "so the model runs on" not in caplog.text


def test_cpu_moe_counts_dense_layers_and_goes_with_gpu_layers(card, cpu, tmp_path):
    card()
    with LLM(save_tiny(tmp_path, **MIXTURES["GLM-4.5-Air"]), cpu_moe=2, n_gpu_layers=2) as llm:
        assert llm.device == f"{cpu}=1,card:0=2 with the experts of 1 layer on {cpu}"
        assert expert_layers(llm, cpu) == [1]


@pytest.mark.parametrize("room", [0, 1, 3])
def test_auto_moves_experts_before_layers_and_says_why(room, mixtral, expected, card, cpu, caplog):
    card(free=int((OTHERS + (room + 0.3) * EXPERTS) / 0.9))
    with LLM(mixtral, **SMALL) as llm:
        assert llm.device.startswith(f"card:0 with the experts of {4 - room} layer")
        assert expert_layers(llm, cpu) == list(range(4 - room))
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=1e-3)
    assert caplog.text.count("free; experts are the first to move, since a token reads only a few of them, so") == 1


def test_auto_moves_layers_too_if_it_must(mixtral, card, cpu):
    card(free=350_000)
    with LLM(mixtral, **SMALL) as llm:
        # How many fit depends on the CPU's block size, to which KV is rounded up.
        assert re.fullmatch(rf"card:0=([12]),{cpu}=\d with the experts of \1 layers? on {cpu}", llm.device)


def test_layers_stay_whole_if_the_cards_together_hold_them(mixtral, card):
    for name in ("one", "two"):
        card(name, free=int((OTHERS + 2.3 * EXPERTS) / 0.9))
    with LLM(mixtral, **SMALL) as llm:
        assert llm.device == "one:0=2,two:0=2"


def test_a_card_without_experts_keeps_attention_or_names_the_flag(mixtral, card, cpu, caplog):
    card().refuses = lambda node: isinstance(node, ops.Experts)
    with LLM(mixtral) as llm:
        assert llm.device == f"card:0 with the experts of 4 layers on {cpu}"
    assert "card:0 cannot run model.layers.3.mlp.experts (Experts, F32)" in caplog.text
    with pytest.raises(DeviceError, match=r"\(Experts, F32\); run the experts on the CPU with cpu_moe"):
        LLM(mixtral, device="card")


def test_a_named_card_that_is_too_small_names_the_flag(mixtral, card):
    card(free=2 * EXPERTS)
    with pytest.raises(OutOfMemory, match="--cpu-moe"):
        LLM(mixtral, device="card")


def test_inspect_takes_cpu_moe(mixtral, card, command):
    card(free=14_000_000)
    report = json.loads(command("inspect", mixtral, "--device", "card", "--cpu-moe", "--json").out)
    assert (report["fits"], "with the experts of 4 layers" in report["judged_on"]) == (True, True)
    with pytest.raises(OptionError, match="cpu_moe needs a device"):
        inspect(mixtral, cpu_moe=True)


@pytest.mark.parametrize(("cache", "evicts"), [(GraphCache(), False), (GraphCache(max_entries=3), True)])
def test_the_graph_cache_holds_every_part_unless_its_plugin_bounds_it(cache, evicts, mixtral, card):
    device = card()
    device.cache = cache
    device.key = lambda step: int(step.past_lengths[0]) % 15  # with five parts, more than the usual 64 entries
    with LLM(mixtral, cpu_moe=True) as llm:
        llm.generate(TOKENS[:1], max_tokens=16, ignore_eos=True)
        assert bool(llm.stats()["devices"]["card:0"]["graph_cache"]["evictions"]) == evicts


def test_the_flags(mixtral, card, cpu, command):
    def device(*flags):
        return json.loads(command("run", mixtral, "-p", "a", "-n", 1, "--json", *flags).out)["device"]

    card()
    assert device("--cpu-moe") == f"card:0 with the experts of 4 layers on {cpu}"
    assert device("--n-cpu-moe", 2) == f"card:0 with the experts of 2 layers on {cpu}"
    assert "only one" in command("run", mixtral, "-p", "a", "--cpu-moe", "--n-cpu-moe", 2, status=2).err


@pytest.mark.parametrize("value", [-1, 1.5, "yes"])
def test_a_wrong_cpu_moe(value, mixtral):
    with pytest.raises(OptionError, match=f"cpu_moe is {value!r}"):
        LLM(mixtral, cpu_moe=value)


def test_cpu_moe_says_when_it_changes_nothing(mixtral, tiny, cpu, caplog):
    for model, reason in ((tiny, "the model has no experts"), (mixtral, f"the whole model runs on {cpu}")):
        with LLM(model, cpu_moe=True) as llm:
            assert (llm.device, f"cpu_moe changes nothing, since {reason}" in caplog.text) == (cpu, True)


@pytest.mark.parametrize(
    ("model", "flags", "first_step"),
    [("mixtral", (), 600), ("mixtral", ("--max-step-tokens", 512), 512), ("tiny", (), 512)],
)
def test_experts_get_longer_steps_unless_the_user_chose(model, flags, first_step, probe, command, request):
    path = request.getfixturevalue(model)
    command("run", path, "--device", "probe", "--raw", "-p", "1" * 600, "-n", 1, *flags)
    assert len(probe.steps[0].tokens) == first_step


def test_an_accelerator_keeps_the_usual_step(mixtral, card):
    device = card()
    with LLM(mixtral) as llm:
        llm.generate(random_tokens(600), max_tokens=1)
    assert len(device.steps[0].tokens) == 512


@pytest.mark.parametrize("backend", [f"{name}:CPU" for name in ("cpu", "numpy") if name in BACKENDS])
@pytest.mark.parametrize("fits", [True, False])
def test_experts_are_read_ahead_if_they_fit_and_else_run_from_disk(fits, backend, tmp_path, monkeypatch, caplog):
    model = save_tiny(tmp_path, **MIXTURES["Mixtral"], intermediate_size=4096)
    nbytes, touched = 4 * 2 * 4 * 3 * 4096 * 64, []
    monkeypatch.setattr(Weight, "touch_pages", lambda weight: touched.append(weight.nbytes))
    for module in ("runtime_core.backend.host", *["runtime_core_cpu.device"] * (backend == "cpu:CPU")):
        monkeypatch.setattr(f"{module}.available_memory", lambda: int((1.5 if fits else 0.5) * nbytes))
    options = {"graph_cache_bytes": 0} | EXACT.get(backend.partition(":")[0], {})
    with LLM(model, device=backend, backend_options=options, **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(load_reference(model), TOKENS), atol=5e-4)
    assert (sum(touched), "will read them from disk" in caplog.text) == (nbytes * fits, not fits)


@pytest.mark.parametrize("device", [None, "numpy"])
def test_inspect_tells_fitting_from_running_off_the_disk(device, mixtral, monkeypatch):
    def verdict(free):
        free_on_the_host(monkeypatch, free)
        report = inspect(mixtral, device=device, ctx_size=80)
        return report["fits"], report["runs_from_disk"]

    scratch = 4 * 2048 * (384 + 4 * 64 + 2 * (96 + 2 * 64))
    assert verdict(int((scratch + 6 * EXPERTS) / 0.9)) == (True, False)
    assert verdict(int((scratch + 2 * EXPERTS) / 0.9)) == (False, True)
    assert verdict(100_000) == (False, False)


def free_on_the_host(monkeypatch, nbytes):
    monkeypatch.setenv("RUNTIME_CORE_GRAPH_CACHE_BYTES", "0")
    monkeypatch.setattr(host, "available_memory", lambda: int(nbytes))


def test_kv_leaves_room_for_mapped_experts(mixtral, monkeypatch, tmp_path):
    model = shutil.copytree(mixtral, tmp_path / "model")
    edit_json(model / "config.json", max_position_embeddings=100_000)
    free_on_the_host(monkeypatch, 30e6)
    largest = inspect(model, device="numpy")["largest_context"]
    assert [inspect(model, device="numpy", ctx_size=size)["fits"] for size in (largest, largest + 64)] == [True, False]
    with LLM(model, device="numpy") as llm:
        assert llm.ctx_size == pytest.approx(largest, abs=32)


def test_the_parts_of_a_split_are_not_each_charged_a_steps_scratch(mixtral, probe, cpu, monkeypatch):
    probe.cache = GraphCache(max_bytes=0)
    with LLM(mixtral, device="probe", cpu_moe=True) as llm:
        held = llm._worker.post(lambda engine: sum(each.program.nbytes for each in engine.scheduler.runners)).result()
    scratch = 4 * 2048 * (384 + 4 * 64 + 2 * (96 + 2 * 64))  # of the whole model, which has nine parts
    monkeypatch.setattr("runtime_core.scheduler.budget._USABLE", (held + 2 * scratch) / host.available_memory())
    with LLM(mixtral, device="probe", cpu_moe=True) as llm:
        assert llm.ctx_size == 1024


def test_auto_splits_a_model_that_the_host_alone_cannot_hold(mixtral, card, install_plugin):
    card().refuses = lambda node: isinstance(node, ops.Experts)
    install_plugin("copier", **Probe().plugin(automatic=True, priority=99, free_bytes=4 * EXPERTS + 50_000))
    assert "card:0 with the experts of 4 layers on copier:CPU" in inspect(mixtral, device="auto")["judged_on"]


def test_experts_stay_with_layers_that_a_card_refuses(mixtral, card, cpu, caplog):
    card().refuses = lambda node: isinstance(node, ops.Attention)
    with LLM(mixtral) as llm:
        assert (llm.device, "first to move" in caplog.text) == (f"card:0=0,{cpu}=4,card:0=0", False)


def test_no_gpu_layers_is_the_same_as_a_cpu(mixtral, card, cpu, caplog):
    card()
    with LLM(mixtral, n_gpu_layers=0, cpu_moe=True) as llm:
        assert llm._worker.post(lambda engine: engine.scheduler.limits.tokens).result() == 2048
    assert f"the whole model runs on {cpu}" in caplog.text


def test_cpu_moe_says_when_it_names_only_dense_layers(tmp_path, caplog):
    inspect(save_tiny(tmp_path, **MIXTURES["GLM-4.5-Air"]), device="numpy", cpu_moe=1)
    assert "cpu_moe changes nothing, since those layers are dense" in caplog.text


@pytest.mark.skipif("cpu" not in BACKENDS, reason="it needs the plugin cpu")
def test_experts_in_a_codebook_type_are_mapped_as_they_are(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, **MIXTURES["Mixtral"], intermediate_size=4096)
    path = write_gguf(folder, tmp_path / "model.gguf", encode=quantised("MXFP4"))
    scratch = 4 * 2048 * (384 + 4 * 64 + 2 * (4096 + 2 * 64))
    free_on_the_host(monkeypatch, (scratch + 1.5 * path.stat().st_size) / 0.9)
    assert inspect(path)["fits"] is True


@pytest.mark.skipif("openvino" not in BACKENDS, reason="it needs the plugin openvino")
def test_a_device_that_widens_weights_says_so_when_they_do_not_fit(tmp_path, monkeypatch):
    path = write_gguf(save_tiny(tmp_path, intermediate_size=4096), tmp_path / "model.gguf", encode=quantised("MXFP4"))
    free_on_the_host(monkeypatch, path.stat().st_size)
    with pytest.raises(OutOfMemory, match="since it widens MXFP4; use a file in a type such as Q4_K_M"):
        LLM(path, device="openvino:CPU")
