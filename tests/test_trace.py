import json
import os

import pytest

from runtime_core import LLM, OptionError
from tests.support.tiny import random_tokens


def test_a_trace_has_steps_and_decisions_with_their_reasons(tiny, probe, tmp_path):
    probe.key, path = lambda step: len(step.tokens), tmp_path / "trace.json"
    for _ in range(2):  # an earlier trace is replaced
        with LLM(tiny, device="probe", trace=path, backend_options={"graph_cache_entries": 1}) as llm:
            llm.generate(random_tokens(250), max_tokens=10, ignore_eos=True)
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] != "M"]
    steps = [event for event in events if event["name"] == "step"]
    assert [step["args"]["reason"] for step in steps] == ["250 tokens of 1 sequences"] + ["1 tokens of 1 sequences"] * 9
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(steps, steps[1:], strict=False))  # noqa: RUF007
    assert [(event["name"], event["args"]["reason"]) for event in events[1:] if event not in steps] == [
        ("grow", "KV has 16 blocks of 16 tokens"),
        *[("compile", "nothing is cached for it")] * 2,
        ("evict", "the cache holds at most 1 entries"),
        ("grow", "KV has 32 blocks of 16 tokens"),
        ("rebind", "KV went from 17 to 33 blocks"),
    ]


def test_a_trace_never_overwrites_another_kind_of_file(tiny_copy):
    before = (tiny_copy / "config.json").read_bytes()
    with pytest.raises(OptionError, match="exists and is not a trace"):
        LLM(tiny_copy, device="numpy", trace=tiny_copy / "config.json")
    assert (tiny_copy / "config.json").read_bytes() == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_ends_the_trace_and_not_the_answer(tiny, caplog):
    with LLM(tiny, device="numpy", trace="/dev/full") as llm:
        assert len(llm.generate([5], max_tokens=3, ignore_eos=True).token_ids) == 3
    assert "the trace ends here" in caplog.text
