"""Finding plugins and choosing a device."""

import json

import pytest

from runtime_core import LLM, DeviceError, devices
from runtime_core.backend import Device, DeviceKind, hookimpl
from runtime_core.scheduler import choose_device
from tests.support.processes import python

HEAD = "from runtime_core.backend import hookimpl\nfrom runtime_core.errors import Unavailable\nAPI_VERSION = 1\n"
OPEN = "@hookimpl\ndef open_device(): ...\n"
BROKEN = {
    "import absent_driver": "No module named 'absent_driver'",
    "print('hello'); raise SystemExit(3)": "SystemExit",
    "API_VERSION = 99": "written for plugin API 99",
    HEAD + OPEN: "lacks the hooks list_devices",
    HEAD + "@hookimpl\ndef list_device(): ...": "unknown hook 'list_device'",
    HEAD + OPEN + "@hookimpl\ndef list_devices(): raise Unavailable('no driver')": "no driver",
    HEAD + OPEN + "@hookimpl\ndef list_devices(): return []": "found no device",
    HEAD + OPEN + "@hookimpl\ndef list_devices(): return ['card']": "not a Device",
    "from runtime_core.backend import Device\nDevice(id=0, name='', kind=1, total_bytes=0, free_bytes=0)": "Device.id",
}


@pytest.mark.parametrize("source", BROKEN, ids=BROKEN.values())
def test_a_broken_plugin_is_explained_and_harms_no_other(source, install_plugin, tiny):
    choice = devices()["auto"]
    install_plugin("broken", source)
    (report,) = (plugin for plugin in devices()["plugins"] if plugin["name"] == "broken")
    assert BROKEN[source] in report["problem"]
    with pytest.raises(DeviceError, match=BROKEN[source]):
        LLM(tiny, device="broken")
    with LLM(tiny) as llm:
        assert llm.device == choice


def test_a_plugin_that_prints_leaves_json_clean(install_plugin):
    install_plugin("noisy", "print('Welcome!')")
    finished = python("-m", "runtime_core", "devices", "--json")
    assert "noisy" in [plugin["name"] for plugin in json.loads(finished.stdout)["plugins"]]
    assert "Welcome!" in finished.stderr


def test_a_driver_that_prints_while_it_runs_leaves_json_clean(install_plugin, tiny):
    source = """
import ctypes, os
from runtime_core import reference
from runtime_core.reference import API_VERSION, hookimpl, list_devices

@hookimpl
def open_device(options):
    print("from Python"), os.write(1, b"from a descriptor"), ctypes.CDLL(None).puts(b"from C")
    return reference.open_device(options)
"""
    install_plugin("noisy", source)
    finished = python("-m", "runtime_core", "run", tiny, "--device", "noisy", "-p", "a", "-n", 2, "--json")
    assert json.loads(finished.stdout)["device"] == "noisy:CPU"
    assert all(f"from {origin}" in finished.stderr for origin in ("Python", "a descriptor", "C"))


def test_a_name_stays_with_its_own_distribution(install_plugin, tiny):
    install_plugin("numpy", HEAD)
    problems = [plugin["problem"] for plugin in devices()["plugins"] if plugin["name"] == "numpy"]
    assert problems[0] is None
    assert "both claim this name" in problems[1]
    with LLM(tiny, device="numpy") as llm:
        assert llm.logits([5]).any()


def test_a_name_claimed_twice_is_refused(install_plugin):
    install_plugin("twin", HEAD)
    install_plugin("twin", HEAD)
    with pytest.raises(DeviceError, match=r"plugin. 1.0 and plugin. 1.0 both claim this name"):
        choose_device("twin")


@pytest.mark.parametrize("name", ["tpu", "numpy:7", "numpy:", ""])
def test_a_named_device_is_never_replaced(name):
    with pytest.raises(DeviceError, match=r"there is no .* choose from: auto, .*numpy:CPU"):
        choose_device(name)


def test_auto_goes_by_kind_then_free_memory(install_plugin):
    def device(name, kind, free, automatic=True):
        return Device(id=name, name=name, kind=kind, total_bytes=99, free_bytes=free, automatic=automatic)

    listed = [
        device("shared", DeviceKind.INTEGRATED, 90),
        device("busy", DeviceKind.DISCRETE, 10),
        device("idle", DeviceKind.DISCRETE, 20),
        device("simulator", DeviceKind.DISCRETE, 99, automatic=False),
    ]
    install_plugin("cards", API_VERSION=1, list_devices=hookimpl(lambda: listed), open_device=hookimpl(lambda: None))
    assert str(choose_device("auto")) == str(choose_device("cards")) == "cards:idle"
    assert str(choose_device("CARDS:Simulator")) == "cards:simulator"
    del listed[1:3]
    assert str(choose_device("auto")) == "cards:shared"
