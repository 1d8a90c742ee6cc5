"""What `devices` says, whatever is missing."""

import subprocess
import sys
from contextlib import closing

import pytest

from plugins.cann.tests.standin.build import COMPILER
from runtime_core import LLM, Error
from runtime_core.backend.discovery import load_plugin
from runtime_core_cann.ascendcl.pyacl import choose_binding
from runtime_core_cann.ascendcl.stream import Stream


def problem():
    return load_plugin("cann").problem


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """The empty folder of a toolkit's libraries."""
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    (tmp_path / "lib64").mkdir()
    return tmp_path / "lib64"


@pytest.fixture
def other_acl(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "acl.py").write_text


def test_importing_loads_no_library_and_starts_no_thread(npu):
    script = "import runtime_core_cann, threading; print(threading.active_count(), open('/proc/self/maps').read())"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith("1 ")
    assert "standin.so" not in output


def test_each_device_is_listed_with_its_memory_and_binding(npu, pyacl):
    npu["devices"], npu["memory"] = 2, 2**30
    listed = [(device.id, device.name, device.free_bytes) for device in load_plugin("cann").devices]
    assert listed == [(index, "Ascend910B3 (stand-in), through pyACL", 2**30) for index in "01"]


def test_listing_holds_no_device_and_leaves_the_threads_context_alone(npu):
    npu["devices"] = 2
    with closing(Stream(choose_binding()[0], 0)) as stream:
        references = npu["device references"]
        assert problem() is None
        assert npu["device references"] == references
        stream.binding.call("aclrtSynchronizeStream", stream.handle)


def test_a_busy_device_does_not_hide_the_others(npu, caplog):
    npu["devices"] = 2
    npu.fail("aclrtSetDevice", 507899, times=1)
    assert [device.id for device in load_plugin("cann").devices] == ["1"]
    assert "device 0 is unusable: aclrtSetDevice failed with code 507899" in caplog.text


def test_without_a_toolkit_auto_moves_on_and_naming_it_is_an_error(model):
    with LLM(model) as llm:
        assert not llm.device.startswith("cann")
    with pytest.raises(Error, match=r"the CANN toolkit is missing .*; install Huawei's CANN toolkit"):
        LLM(model, device="cann")


def test_without_operators(npu, libraries):
    (libraries / "libacl_rt.so").symlink_to(npu.home / "standin.so")
    assert "CANN's operators are missing" in problem()


def test_without_a_driver(libraries):
    empty = [*COMPILER, "-shared", "-nostdlib", "-Wl,--no-as-needed", "-xc++", "/dev/null", "-o"]
    subprocess.run([*empty, libraries / "libascend_hal.so"], check=True)
    subprocess.run([*empty, libraries / "libacl_rt.so", "-L", libraries, "-lascend_hal"], check=True)
    assert problem().startswith("the Ascend driver is missing")


def test_with_a_damaged_library(libraries):
    (libraries / "libacl_rt.so").write_text("damaged")
    assert problem().startswith("libacl_rt.so does not load")


def test_without_a_device(npu):
    npu["devices"] = 0
    assert problem().startswith("CANN finds no device; check that the Ascend driver is installed")
    npu.fail("aclrtGetDeviceCount", 507899)
    assert problem().startswith("CANN reaches no device: aclrtGetDeviceCount failed with code 507899")


def test_with_an_older_chip(npu):
    npu["chip"] = 310
    assert "the Ascend310P3 lacks operators" in problem()


@pytest.mark.parametrize("npu", ["without casts"], indirect=True)
def test_with_a_toolkit_that_lacks_the_operator_that_every_node_needs(npu):
    assert problem().startswith("this CANN toolkit lacks aclnnCast")


def test_the_unrelated_pyacl_is_named_beside_the_missing_toolkit(other_acl):
    other_acl("class AccessControlList: ...")
    assert "the package pyacl is unrelated" in problem()
    assert "the CANN toolkit is missing" in problem()


@pytest.mark.parametrize(("source", "remark"), [("", "is not Huawei's pyACL"), ("print 1", "does not import")])
def test_another_module_acl_is_passed_over_aloud(npu, model, other_acl, source, remark):
    other_acl(source)
    assert f"through ctypes, since the module acl {remark}" in load_plugin("cann").devices[0].name
    with pytest.raises(Error, match=remark):
        LLM(model, device="cann", backend_options={"binding": "pyacl"})


@pytest.mark.parametrize("binding", ["auto", "ctypes"])
def test_the_binding_carries_the_calls(npu, pyacl, model, check_answer, binding):
    with LLM(model, device="cann", backend_options={"binding": binding}) as llm:
        check_answer(llm)
    assert bool(pyacl.calls["aclrtMemcpy"]) == bool(pyacl.calls["aclrtMapMem"]) == (binding == "auto")


def test_what_an_older_pyacl_lacks_goes_through_ctypes(npu, pyacl, model, check_answer):
    del pyacl.rt.map_mem, pyacl.get_soc_name
    with LLM(model, device="cann", backend_options={"pool": "vmm"}) as llm:
        check_answer(llm)
