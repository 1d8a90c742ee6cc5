"""Runs each runtime in fresh processes, for speed and for accuracy."""

import compileall
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np

import runtime_core
from benchmarks.peers.fork import IK, long_task, short_task
from benchmarks.prepare import PEERS, peer_python
from benchmarks.processes import piped
from runtime_core import Tokenizer
from runtime_core.backend.host import default_threads, host_device

OURS = "runtime-core"
RUNNERS = {OURS: "run_ours.py", "llama.cpp": "run_llama_cpp.py", "GenAI": "run_genai.py"}
RUNTIMES = [OURS, "llama.cpp", IK, "GenAI"]
DEPTHS = {"cpu": 8000, "openvino": 4096}  # the tokens in a long prompt


def fill_page_cache(model: Path) -> None:
    """Read the file, so that no runtime waits for the disk."""
    with model.open("rb") as file:
        while file.read(2**24):
            pass


class Runs:
    """Starts the scripts in runners/, each in a fresh process of its runtime's own Python environment."""

    def __init__(self, work: Path, device: str, peers: Sequence[str] = (), llama_bench: Path | None = None) -> None:
        self._runtimes = [OURS, *peers]
        self._llama_bench = llama_bench
        self._work = work
        self._device = device
        for package in (runtime_core, import_module(f"runtime_core_{device}")):  # pip did this for the peers
            compileall.compile_dir(package.__path__[0], quiet=1)

    def command(self, runtime: str, model: Path, task: str, **settings: object) -> list[object]:
        python = sys.executable if runtime == OURS else peer_python(self._work, runtime)
        job = {"model": str(model), "task": task, "device": self._device, "threads": default_threads(), **settings}
        job["spawned"] = time.monotonic()
        return [python, Path(__file__).parent / "runners" / RUNNERS[runtime], json.dumps(job)]

    def run(self, runtime: str, model: Path, task: str, **settings: object) -> str:
        environment = os.environ | {"CI": "true"}  # or GenAI's `import openvino` reports usage
        environment["RUNTIME_CORE_CACHE_DIR"] = str(self._work / "cache")
        command = self.command(runtime, model, task, **settings)
        finished = subprocess.run(command, capture_output=True, text=True, env=environment)
        if finished.returncode:
            sys.exit(f"{runtime} failed on {model.name}:\n{finished.stderr[-2000:]}")
        return finished.stdout

    def figures(self, runtime: str, model: Path, task: str, **settings: object) -> dict[str, float]:
        """Run a task, and read the figures on the last line of its output."""
        return json.loads(self.run(runtime, model, task, **settings).splitlines()[-1])

    def round(self, model: Path, task: str, number: int) -> dict[str, dict[str, float]]:
        """Measure each runtime once, and return the figures by runtime. The order rotates from round to round."""
        fill_page_cache(model)
        runtimes = [runtime for runtime in self._runtimes if self._takes_part(runtime, model, task)]
        first = number % len(runtimes)
        return {runtime: self._measure(runtime, model, task) for runtime in runtimes[first:] + runtimes[:first]}

    def _takes_part(self, runtime: str, model: Path, task: str) -> bool:
        if runtime == "GenAI":  # it opens no IQ type, nor the mix with Q5_0 that 360M's row length makes of Q4_K_M
            return "IQ" not in model.stem and model.stem != "360M-Q4_K_M"
        return not (runtime == "llama.cpp" and task == "long" and IK in self._runtimes)  # its fork is far faster there

    def _measure(self, runtime: str, model: Path, task: str) -> dict[str, float]:
        """Run a task with an empty disk cache. On OpenVINO, our short task is followed by a restart from that cache."""
        depth = DEPTHS[self._device]
        if runtime == IK:
            return (
                short_task(self._llama_bench, model) if task == "short" else long_task(self._llama_bench, model, depth)
            )

        def figures_of(task: str, **settings: object) -> dict[str, float]:
            found = self.figures(runtime, model, task, depth=depth, **settings)
            os.sync()  # so that no write-back runs beside the next process
            return found

        shutil.rmtree(self._work / "cache", ignore_errors=True)
        figures = figures_of(task)
        if runtime != OURS:
            return figures
        if self._device == "openvino":
            return figures | (figures_of("restart") if task == "short" else {})
        if task == "short":
            return figures | {"arithmetic": float(subprocess.check_output(self.limit_command("arithmetic")))}
        in_q8_0 = figures_of(task, settings={"kv_type": "q8_0"})
        return figures | {f"{name}_q8_0": value for name, value in in_q8_0.items()}

    def bandwidth(self) -> float:
        """Measure the bytes a second at which the default number of threads read memory."""
        with piped(*self.limit_command("bandwidth")) as ask:
            return ask({})["bandwidth"]

    def limit_command(self, name: str) -> list[object]:
        """Compile the program that measures one of the machine's limits, and return the command that runs it."""
        program, source = self._work / name, Path(__file__).with_name(f"{name}.c")
        subprocess.run(["cc", "-O2", "-march=native", source, "-pthread", "-o", program], check=True)
        return [program, str(default_threads())]

    def divergence(self, model: Path, reference: object = None, *, kv_types: bool = False) -> dict[str, float]:
        """The mean KL divergence from float32 transformers on this file, or from the model `reference`, by runtime.

        GenAI gives no logits. llama.cpp's figure is the better of flash attention on and off.
        With `kv_types`, there are also figures for KV in q8_0, and for each type as our only source of rounding.
        """
        from tests.support.reference import PASSAGE, load_reference, mean_kl, reference_logits

        tokens = Tokenizer(model).encode(PASSAGE)[:384]
        output = self._work / "logits.npy"
        expected = reference_logits(reference or load_reference(model), tokens)

        def divergence_of(runtime: str, **settings: object) -> float:
            self.run(runtime, model, "logits", tokens=tokens, output=str(output), **settings)
            return mean_kl(expected, np.load(output))

        peer = min(divergence_of("llama.cpp", flash_attention=mode) for mode in (True, False))
        found = {OURS: divergence_of(OURS), "llama.cpp": peer}
        if kv_types:
            found |= {f"{runtime} q8_0": divergence_of(runtime, settings={"kv_type": "q8_0"}) for runtime in found}
            for name in ("f16", "q16", "q8_0"):
                found[name] = divergence_of(OURS, settings={"kv_type": name, "backend_options": {"activations": "f32"}})
        return found

    def setting(self) -> str:
        machine = f"{host_device(priority=0).name}, {default_threads()} threads, Python {platform.python_version()}"
        peers = ", ".join(f"`{PEERS[peer]}`" if peer in PEERS else peer for peer in self._runtimes[1:])
        return f"{machine}. Device `{self._device}` with {self._detail()}, beside {peers}."

    def _detail(self) -> str:
        if self._device == "openvino":
            return f"OpenVINO {version('openvino')}"
        from runtime_core_cpu.library import instruction_sets

        return f"`{os.environ.get('RUNTIME_CORE_INSTRUCTIONS') or next(iter(instruction_sets()))}`"
