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
