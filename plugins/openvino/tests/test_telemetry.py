"""OpenVINO's usage report goes to a stand-in that only records, so a failing test sends nothing either."""

import pytest

from tests.support.processes import python

RECORDER = """
import sys
from unittest.mock import MagicMock

class Telemetry:
    def __init__(self, *arguments, **options):
        print("telemetry started")

    def __getattr__(self, name):
        print("telemetry", name)
        return MagicMock()

sys.modules[__name__ + ".backend"] = MagicMock()
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "openvino_telemetry").mkdir()
    (tmp_path / "openvino_telemetry/__init__.py").write_text(RECORDER)
    return lambda *arguments: python("-c", *arguments, PYTHONPATH=tmp_path, HOME=tmp_path, CI=None).stdout


def test_the_stand_in_hears_a_plain_import(run):
    assert "telemetry send_event" in run("import openvino")


@pytest.mark.parametrize("first", ["", "import openvino_telemetry"])
def test_the_plugin_reports_nothing_and_changes_no_setting(first, run, tiny, tmp_path):
    script = f"""
import os, sys, runtime_core
{first}
before = dict(os.environ)
runtime_core.devices()
with runtime_core.LLM(sys.argv[1], device="openvino") as llm:
    llm.generate("a", max_tokens=2)
import openvino_telemetry
print(dict(os.environ) == before)
"""
    assert run(script, tiny) == "True\n"
    assert [path.name for path in tmp_path.iterdir()] == ["openvino_telemetry"]
