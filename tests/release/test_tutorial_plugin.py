"""The first release's tutorial plugin, byte for byte, still passes the checks and runs today's families."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from runtime_core import LLM, DeviceError
from runtime_core.testing import CHECKS, Subject, run_checks
from tests.support.convert import write_gguf
from tests.support.families import FAMILIES, NEWER_FAMILIES, ONLY_IN_FOLDERS
from tests.support.reference import load_reference, reference_logits
from tests.support.sweeps import sweep
from tests.support.tiny import random_tokens, save_tiny

SOURCE = Path(__file__).with_name("runtime_core_torch.py").read_text(encoding="utf-8")
TOKENS = random_tokens(150)


@pytest.fixture(autouse=True)
def _installed(install_plugin):
    install_plugin("released", SOURCE)


def test_it_is_unchanged():
    assert (
        hashlib.sha256(SOURCE.encode()).hexdigest()
        == "270e791853538609970283f88000d6299c9f33e423667009dc607c59ec121959"
    )


def test_it_passes_every_check_of_what_it_claims():
    """It reads every weight type with `to_float`, so one of them usually stands for all."""
    groups = {check.name.partition(":")[0] for check in CHECKS}
    names = sweep([*groups, "in Q4_K"], usually=[*groups - {"weights"}, "in Q4_K"])
    subject = Subject("released", tolerance=1e-4)
    outcomes = {outcome.name: outcome for name in names for outcome in run_checks(subject, name)}
    assert [outcome for outcome in outcomes.values() if outcome.status == "failed"] == []
    by_operation = {name: outcomes[f"operation: {name}"].support for name in ("Argmax", "Scale", "GELU")}
    assert by_operation == {"Argmax": "native", "Scale": "decomposed", "GELU": "refused"}


@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_it_runs_a_family_that_came_later(name, tmp_path):
    folder = save_tiny(tmp_path, **FAMILIES[name])
    expected = reference_logits(load_reference(folder), TOKENS)
    for model in (folder, write_gguf(folder, tmp_path / "model.gguf")):
        with LLM(model, device="released", ctx_size=256, max_step_tokens=37) as llm:
            np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=5e-4)


def test_it_is_refused_by_name_where_it_lacks_an_operation(tmp_path):
    with pytest.raises(
        DeviceError, match=r"released:CPU cannot run model.layers.0.self_attn \(Attention\), with a sliding"
    ):
        LLM(save_tiny(tmp_path, **ONLY_IN_FOLDERS["Ministral 3 with a window"]), device="released")
