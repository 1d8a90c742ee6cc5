"""Runs 10,000 mixed and cancelled requests, and watches memory and compiles."""

import tempfile
from pathlib import Path

import psutil

from benchmarks.publish import publish, table
from runtime_core import LLM
from runtime_core.testing import write_tiny_model
from tests.support.workload import Workload

MARKS = (100, 500, 1000, 2500, 5000, 7500, 10_000)


def main() -> None:
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(write_tiny_model(Path(folder) / "tiny.gguf", types=["Q8_0"]), device="openvino:CPU") as llm,
    ):
        workload = Workload(llm)
        for requests in range(10, MARKS[-1] + 1, 10):
            workload.wave(10)
            if requests in MARKS:
                stats = llm.stats()
                resident = psutil.Process().memory_info().rss
                megabytes = [f"{nbytes / 1e6:.1f}" for nbytes in (resident, stats["pool"]["reserved_bytes"])]
                counts = [workload.outcomes["cancelled"], workload.outcomes["failed"], stats["steps"]["count"]]
                rows.append([*(f"{n:,}" for n in (requests, *counts)), stats["graph_cache"]["compiles"], *megabytes])
    header = ["Requests", "Cancelled", "Failed", "Steps", "Compiles", "Resident, MB", "Pool, MB"]
    publish("memory.md", "soak", table(header, rows))
