"""A vendor's first day: the examples work, and each usual slip in a copy of the template is named."""

import json
from pathlib import Path

import pytest

from runtime_core import LLM, DeviceError, devices
from runtime_core.cli import main
from runtime_core.graph import ops
from runtime_core.reference.operations import OPERATIONS
from runtime_core.testing import Subject, run_checks
from runtime_core.testing.operations import operation_checks

EXAMPLES = Path(__file__).parent.parent / "examples"
TEMPLATE = (EXAMPLES / "numpy_backend/runtime_core_example.py").read_text()
TYPO = "np.cos(angles)", "np.cosine(angles)"
TYPO_LINE = 1 + TEMPLATE[: TEMPLATE.index(TYPO[0])].count("\n")


@pytest.fixture
def edited(install_plugin):
    """Installs the template as the backend "mine", with one text replaced."""

    def install(old="", new=""):
        assert old in TEMPLATE
        install_plugin("mine", TEMPLATE.replace(old, new))

    return install


def test_the_torch_example_passes_the_checks_of_its_operations_and_its_memory(install_plugin):
    install_plugin("mine", (EXAMPLES / "torch_backend/runtime_core_torch.py").read_text())
    for only in ("operation:", "model: a batch", "growth", "kv_layout"):
        assert {outcome.status for outcome in run_checks(Subject("mine"), only)} - {"skipped"} == {"passed"}


def test_check_says_how_each_operation_ran(edited, capsys):
    edited()
    assert main(["check", "--device", "mine", "--only", "operation", "--json"]) == 0
    support = {check["name"]: check["support"] for check in json.loads(capsys.readouterr().out)["checks"]}
    by_operation = [support[f"operation: {name}"] for name in ("RoPE", "ScaleByPosition", "Softcap")]
    assert by_operation == ["native", "decomposed", "refused"]
    assert main(["check", "--device", "mine", "--only", "ScaleColumns"]) == 0
    assert "passed  operation: ScaleColumns (decomposed)\n" in capsys.readouterr().out


def test_a_typo_is_reported_with_its_line_and_logged_with_its_traceback(edited, tiny, capsys):
    edited(*TYPO)
    for flags, tracebacks in (([], 0), (["-vv"], 1)):
        assert main(["run", str(tiny), "-p", "Hi", "--device", "mine", *flags]) == 1
        said = capsys.readouterr().err
        assert f"in rope at plugin0.py:{TYPO_LINE})" in said.splitlines()[-1]
        assert said.count(f'plugin0.py", line {TYPO_LINE}, in rope') == tracebacks


def test_check_prints_a_typos_traceback_once(edited, capsys):
    edited(*TYPO)
    assert main(["check", "--device", "mine", "--only", "RoPE"]) == 1
    said = capsys.readouterr().out
    assert (said.count("failed  "), said.count(f'plugin0.py", line {TYPO_LINE}, in rope')) == (2, 1)


def test_a_typo_at_import_is_reported_with_its_line(edited):
    edited("backend.KVLayout", "backend.KvLayout")
    (problem,) = [plugin["problem"] for plugin in devices()["plugins"] if plugin["name"] == "mine"]
    assert "in <module> at plugin0.py:13" in problem


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("API_VERSION = 1", "", "does not set API_VERSION; add the line API_VERSION = 1"),
        ("self.block_size = KV.block_size", "", r"Program of mine:CPU \(ExampleProgram\) has no block_size"),
        ("self.block_size = KV.block_size", "self.block_size = 0", "has the block_size 0"),
        ("self.block_bytes =", "self.blocks =", "has no block_bytes"),
        ("self.nbytes =", "self.size =", "has no nbytes"),
        ("self.limits = limits", "", "has no limits"),
        ("value_bytes=4", "value_bytes='f32'", "KVLayout.value_bytes is 'f32'"),
        ("return KV\n", "return 16\n", "kv_layout gave 16"),
    ],
)
def test_what_is_missing_is_named_at_load(old, new, message, edited, tiny):
    edited(old, new)
    with pytest.raises(DeviceError, match=message):
        LLM(tiny, device="mine")


def test_an_executable_without_its_state_is_named(edited, tiny):
    edited("        self.bind(state)\n", "")
    with LLM(tiny, device="mine") as llm, pytest.raises(DeviceError, match="has no state"):
        llm.generate([5], max_tokens=1)


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("backend.argmax(x)", "x.argmax(1).astype(np.int32)", "operation: Argmax"),
        ("return KV\n", "return replace(KV, value_bytes=2)\n", "kv_layout"),
        ("return KV\n", "return replace(KV, block_size=8, value_bytes=8)\n", "kv_layout"),
    ],
)
def test_a_broken_contract_fails_its_check(old, new, check, edited):
    edited(old, new)
    (outcome,) = run_checks(Subject("mine"), check)
    assert (outcome.status, outcome.traceback) == ("failed", "")


def test_an_operation_that_must_be_native_fails_if_it_is_decomposed_or_refused(edited):
    edited()
    for kind in (ops.ScaleByPosition, ops.GELU):
        (outcome,) = run_checks(Subject("mine", native=[kind]), f"operation: {kind.__name__}")
        assert (outcome.status, "natively" in outcome.reason) == ("failed", True)


LLAMAS = {ops.Embed, ops.Linear, ops.RMSNorm, ops.RoPE, ops.KVWrite, ops.Attention, ops.SiLU, ops.Add, ops.Multiply}
LLAMAS |= {ops.SelectRows}


@pytest.mark.parametrize("kind", sorted(set(OPERATIONS) - LLAMAS, key=str), ids=lambda kind: kind.__name__)
def test_a_claimed_operation_is_checked_whatever_else_the_device_lacks(kind, probe):
    probe.refuses = lambda node: type(node) not in {kind, *LLAMAS}
    assert dict(operation_checks())[f"operation: {kind.__name__}"](Subject("probe")) == "native"
