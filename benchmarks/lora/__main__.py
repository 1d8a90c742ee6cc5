"""Measures what a rank-16 adapter on every matrix of every layer costs, used and unused, beside llama.cpp."""

import argparse
import statistics
import sys
from pathlib import Path

import gguf
import numpy as np

from benchmarks.prepare import DEFAULT_WORK, PEERS, finish_file, model_file, peer_python
from benchmarks.processes import take_turns
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads, host_device
from runtime_core.formats import open_checkpoint

RANK = 16
CASES = [("cpu", "1.7B-Q8_0"), ("cpu", "1.7B-Q4_K_M"), ("cpu", "360M-Q8_0"), ("cpu", "360M-Q4_0")]
CASES += [("openvino", "360M-Q8_0")]


def random_adapter(model: Path) -> Path:
    if not (path := model.with_name(f"adapter-{model.name.partition('-')[0]}.gguf")).exists():
        random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
        for name, weight in open_checkpoint(model).tensors.items():
            if name.startswith("blk.") and len(weight.shape) == 2:
                for side, shape in (("a", (RANK, weight.columns)), ("b", (weight.rows, RANK))):
                    writer.add_tensor(f"{name}.lora_{side}", random.normal(0, 0.02, shape).astype(np.float16))
        finish_file(writer)
    return path


def measure(work: Path, device: str, name: str, rounds: int, turns: int) -> list[object]:
    model = model_file(work, name)
    adapter, runner = random_adapter(model), Path(__file__).with_name("run.py")
    ours = (sys.executable, runner, device, default_threads(), model)
    commands = [(*ours, "", ""), (*ours, adapter, ""), (*ours, adapter, "used")]
    commands += [(peer_python(work, "llama.cpp"), runner, "llama.cpp", default_threads(), model, adapter, "used")]
    answers = [take_turns(commands, turns, number) for number in range(rounds)]
    plain, unused, used, peer = (
        {kind: [turn[kind] for each in answers for turn in each[side]] for kind in ("decode", "prefill")}
        for side in range(len(commands))
    )
    return [
        f"`{device}`, {name.replace('-', ' ')}",
        f"{statistics.median(used['decode']):.1f}",
        *(Ratio.of(side["decode"], plain["decode"]) for side in (used, unused)),
        Ratio.of(used["prefill"], plain["prefill"]),
        Ratio.of(used["decode"], peer["decode"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--turns", type=int, default=8)
    given = parser.parse_args()
    (work := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    rows = [measure(work, *case, given.rounds, given.turns) for case in CASES]
    header = ["Model", "Decode with it, tokens a second", "Over the plain model", "The same if it is loaded and unused"]
    header += ["Prefill over the plain model's", "Decode over llama.cpp's with it"]
    setting = (
        f"{host_device(priority=0).name}, {default_threads()} threads, {given.rounds} rounds of {given.turns} turns."
    )
    publish("lora.md", "speed", f"{setting} The peer is `{PEERS['llama.cpp']}`.\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
