"""Measures a model with recurrent layers beside llama.cpp and ik_llama.cpp, and writes the figures into the docs."""

import json
from pathlib import Path

import numpy as np

from benchmarks.hybrids.random_model import SMALL, TWO_BILLION, random_model
from benchmarks.hybrids.report import ROLLBACK, write_report
from benchmarks.peers.contenders import LLAMA, Contenders, parse_arguments
from benchmarks.peers.measure import OURS, Runs
from benchmarks.prepare import model_file
from tests.support.reference import mean_kl


def divergence(runs: Runs, file: Path, output: Path) -> dict[str, float]:
    """The mean KL divergence of each runtime from ours with nothing rounded."""

    def logits(runtime: str, **job: object) -> np.ndarray:
        runs.run(runtime, file, "logits", tokens=list(range(1000, 40_000, 300)), output=str(output), **job)
        return np.asarray(np.load(output))

    exact = logits(OURS, settings={"backend_options": {"activations": "f32", "kv_type": "f32"}})
    return {runtime: mean_kl(exact, logits(runtime)) for runtime in (OURS, LLAMA)}


arguments = parse_arguments("hybrids", __doc__)
work = arguments.work
vocabulary = model_file(work, "135M-F16")
random_model(work / "Hybrid-F16.gguf", TWO_BILLION, vocabulary_of=vocabulary)
files = {kind: model_file(work, f"Hybrid-{kind}") for kind in ("Q8_0", "Q4_K_M")}
contenders = Contenders(arguments, "hybrids", {OURS: {}, ROLLBACK: {"task": "rollback"}})
contenders.measure(files)
for name, file in files.items():
    if "divergence" not in contenders.results[name]:
        contenders.results[name]["divergence"] = divergence(contenders.runs, file, work / "logits.npy")
        contenders.save()
small = random_model(work / "SmallHybrid-F16.gguf", SMALL, vocabulary_of=vocabulary)
write_report(contenders.results, soak=json.loads(contenders.runs.run(OURS, small, "soak")))
