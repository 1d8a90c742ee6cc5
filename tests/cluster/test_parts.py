"""What needs no running Ray."""

import json
import subprocess
import sys

import pytest

from runtime_core import DeviceError, OptionError
from runtime_core.backend.discovery import plugin_names
from runtime_core.cli import main
from tests.cluster.support import NO_RAY

pytest.importorskip("ray.serve", reason=NO_RAY)

from runtime_core.server.cluster import Replicas, affinity, build
from runtime_core.server.cluster.accelerators import with_accelerators


def chat(*texts):
    return affinity.prefixes_of(json.dumps({"messages": [{"role": "user", "content": x} for x in texts]}).encode())


def test_conversations_that_share_a_system_prompt_each_stay_where_they_are():
    memory, system = affinity.Affinity(), "s" * 1000
    memory.record(chat(system, "a" * 300), "first")
    memory.record(chat(system, "b" * 300), "second")
    assert memory.rank(chat(system, "a" * 300, "more"), {"first": 2, "second": 0})[0] == "first"
    assert memory.rank(chat(system, "b" * 300, "more"), {"first": 0, "second": 2})[0] == "second"
    assert memory.rank(chat(system, "c" * 300), {"first": 1, "second": 0})[0] == "second"
    assert memory.rank(chat(system, "a" * 300), {"first": affinity.SLACK, "second": 0})[0] == "second"


def test_old_prompts_and_lost_replicas_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_BLOCKS", 4)
    memory, loads = affinity.Affinity(), {"busy": 1, "idle": 0}
    for prefixes in ([1, 2], [3, 4], [5, 6, 7]):
        memory.record(prefixes, "busy")
    assert [memory.rank(prefixes, loads)[0] for prefixes in ([1, 2], [3, 4])] == ["idle", "busy"]
    assert memory.rank([5], {"idle": 0}) == ["idle"]
    assert memory.rank([5], loads)[0] == "idle"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "args: .*'model'"),
        ({"model": "m", "options": {"context": 1}}, "options: .*'context'"),
        ({"model": "m", "settings": {"max_queue": -1}}, "max_queue is -1"),
        ({"model": "m", "replicas": {"gpus": 1.5}}, "gpus are 1.5"),
        ({"model": "m", "replicas": {"count": 2}, "options": {"trace": "t"}}, "trace a single one"),
    ],
)
def test_the_builder_names_a_wrong_argument(arguments, complaint):
    with pytest.raises(OptionError, match=complaint):
        build(arguments)


def reserved(device, *, is_local=False, **chosen):
    replicas = with_accelerators(Replicas(**chosen), device, is_local=is_local)
    return replicas.gpus, replicas.npus


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("card", (1, None)),
        ("Card:0", (1, None)),
        ("tensor", (None, 1)),
        ("card:0=2, tensor=2,numpy", (1, 1)),
        ("silent", (None, None)),
        ("numpy", (None, None)),
        ("auto", (None, None)),
    ],
)
def test_a_replica_reserves_what_its_plugins_declare(device, expected, install_plugin, caplog):
    install_plugin("card", "RAY_RESOURCE = 'GPU'")  # none of them has a device on this machine
    install_plugin("tensor", "RAY_RESOURCE = 'NPU'")
    install_plugin("silent", "")
    assert reserved(device) == expected
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda", (1, None)), ("cann", (None, 1)), ("openvino:GPU", (None, None))]
)
def test_our_plugins_reserve_the_same_with_or_without_the_hardware(device, expected):
    if device.partition(":")[0] not in plugin_names():
        pytest.skip(f"the plugin for {device} is not installed")
    assert reserved(device) == expected


def test_auto_follows_this_machine_only_if_the_replicas_run_here(install_plugin, monkeypatch):
    install_plugin("card", "RAY_RESOURCE = 'GPU'")
    monkeypatch.setattr("runtime_core.devices", lambda: {"auto": "card:0"})
    assert reserved("auto", is_local=True) == (1, None)
    assert reserved("auto", is_local=False) == (None, None)


def test_the_users_number_of_accelerators_is_kept(install_plugin):
    install_plugin("card", "RAY_RESOURCE = 'GPU'")
    assert reserved("card", gpus=0) == (0, None)
    assert reserved("card", npus=0.5) == (None, 0.5)


@pytest.mark.parametrize(("device", "reason"), [("absent", "not installed"), ("broken", "no_such_driver")])
def test_a_plugin_that_only_the_cluster_can_load_is_a_warning(device, reason, install_plugin, caplog):
    install_plugin("broken", "import no_such_driver")
    assert reserved(device) == (None, None)
    (message,) = caplog.messages
    assert reason in message
    assert "--replica-gpus" in message


def test_an_unknown_ray_resource_is_refused_by_name(install_plugin):
    install_plugin("card", "RAY_RESOURCE = 'gpu'")
    with pytest.raises(DeviceError, match="card sets RAY_RESOURCE to 'gpu'"):
        reserved("card")


def test_a_wrong_path_is_one_line_before_ray_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    assert main(["serve", str(tmp_path / "missing.gguf"), "--replicas", "2", "--port", "0"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "missing.gguf" in line


def test_without_ray_the_server_imports_and_replicas_name_the_extra():
    code = "import sys; sys.modules['ray'] = None; from runtime_core.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "serve", "m", "--replicas=2"], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, ".[ray]" in line) == (1, True)
