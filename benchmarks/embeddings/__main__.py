"""Measures the texts a second of all-MiniLM-L6-v2 on `cpu`, beside sentence-transformers, GenAI and llama.cpp."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.prepare import (
    DEFAULT_WORK,
    PEERS,
    SENTENCE_TRANSFORMERS,
    exporter_python,
    llama_cpp_source,
    peer_python,
    sentence_transformers_python,
)
from benchmarks.processes import take_turns
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core import Tokenizer
from runtime_core.backend.host import default_threads, host_device

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS, TURNS, BATCH = 2000, 8, 32
OURS, REFERENCE = "runtime-core, with no option", "sentence-transformers, F32"
PASSAGE = Path(__file__).parents[2] / "tests/support/passage.txt"


def texts_by_turn() -> list[list[str]]:
    """Texts of 3 to 170 words, most of them short.

    Each turn gets whole batches of similar length, so that a peer pads no more than if it sorted all texts at once.
    """
    words, random = PASSAGE.read_text("utf-8").split() * 2, np.random.default_rng(0)
    lengths = np.clip(random.lognormal(3.5, 0.9, TEXTS), 3, 170).astype(int)
    starts = random.integers(len(words) // 2, size=TEXTS)
    texts = sorted((" ".join(words[a : a + n]) for a, n in zip(starts, lengths, strict=True)), key=len, reverse=True)
    dealt = [[text for index, text in enumerate(texts) if index // BATCH % TURNS == turn] for turn in range(TURNS)]
    return [random.permutation(each).tolist() for each in dealt]


def converted(work: Path, folder: str, stored_type: str) -> Path:
    if not (path := work / f"MiniLM-{stored_type}.gguf").exists():
        command = [sys.executable, "convert_hf_to_gguf.py", folder, "--outtype", stored_type.lower(), "--outfile", path]
        subprocess.run(command, cwd=llama_cpp_source(work), check=True)
    return path


def exported(work: Path, folder: str, weight_format: str) -> Path:
    if not ((path := work / f"MiniLM-{weight_format}") / "openvino_tokenizer.bin").exists():
        command = [exporter_python(work).with_name("optimum-cli"), "export", "openvino", path, "--model", folder]
        command += ["--task", "feature-extraction", "--library", "transformers", "--weight-format", weight_format]
        subprocess.run(command, check=True, env=os.environ | {"CI": "true"})  # or OpenVINO reports usage
    return path


def contenders(work: Path) -> dict[str, tuple[object, ...]]:
    """Each one's Python, and its arguments for run.py."""
    folder = snapshot_download(
        MODEL, allow_patterns=["*config.json", "modules.json", "tokenizer.json", "model.safetensors"]
    )
    genai, llama = peer_python(work, "GenAI"), peer_python(work, "llama.cpp")
    return {
        OURS: (sys.executable, "runtime_core", folder),
        "runtime-core, `activations=f32`": (sys.executable, "runtime_core", folder, "f32"),
        "runtime-core, `--quantize q8_0`": (sys.executable, "runtime_core", folder, "int8", "q8_0"),
        REFERENCE: (sentence_transformers_python(work), "sentence_transformers", folder),
        "OpenVINO GenAI, F16": (genai, "genai", exported(work, folder, "fp16"), 8),
        "OpenVINO GenAI, int8": (genai, "genai", exported(work, folder, "int8"), 8),
        "llama.cpp, F16": (llama, "llama_cpp", converted(work, folder, "F16")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    (work := arguments.work.resolve()).mkdir(parents=True, exist_ok=True)
    (job := work / "texts.json").write_text(json.dumps(turns := texts_by_turn()))
    named, runner = contenders(work), Path(__file__).with_name("run.py")
    commands = [(python, runner, job, default_threads(), *rest) for python, *rest in named.values()]
    rounds = [dict(zip(named, take_turns(commands, TURNS, n), strict=True)) for n in range(arguments.rounds)]
    seconds = {name: [turn["seconds"] for each in rounds for turn in each[name]] for name in named}
    vectors = {name: np.vstack([turn["vectors"] for turn in rounds[0][name]]) for name in named}
    rows = []
    for name in named:
        cosine = (vectors[name] * vectors[REFERENCE]).sum(axis=1).min()
        ratio = "" if name == OURS else Ratio.of(seconds[name], seconds[OURS])
        rows.append([name, f"{TEXTS * len(rounds) / sum(seconds[name]):.0f}", f"{cosine:.5f}", ratio])
    tokenizer = Tokenizer(MODEL)
    tokens = [len(tokenizer.encode(text, add_special=True)) for turn in turns for text in turn]
    setting = (
        f"{host_device(priority=0).name}, {default_threads()} threads. "
        f"{TEXTS:,} texts of {min(tokens)} to {max(tokens)} tokens, {np.mean(tokens):.0f} on average.\n"
        f"The peers are `{SENTENCE_TRANSFORMERS}`, `{PEERS['GenAI']}` and `{PEERS['llama.cpp']}`."
    )
    header = ["Library and weights", "Texts a second", "Lowest cosine", "The first row is this many times as fast"]
    publish("embeddings.md", "speed", f"{setting}\n\n{table(header, rows)}")


main()
