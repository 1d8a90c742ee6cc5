"""Runs each runtime in fresh processes, for speed and for accuracy."""

import compileall
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np

import runtime_core
from benchmarks.prepare import PEERS, peer_python
from runtime_core import Tokenizer
from runtime_core.backend.host import default_threads, host_device

OURS = "runtime-core"
RUNNERS = {OURS: "run_ours.py", "llama.cpp": "run_llama_cpp.py", "GenAI": "run_genai.py"}
_CANNOT_OPEN = {("GenAI", "360M-Q4_K_M")}  # its row length makes it a mix with Q5_0


def fill_page_cache(model: Path) -> None:
    """Read the file, so that no runtime waits for the disk."""
    with model.open("rb") as file:
        while file.read(2**24):
            pass


class Runs:
    """Starts the scripts in runners/, each in a fresh process of its runtime's own Python environment."""

    def __init__(self, work: Path, device: str) -> None:
        self._work = work
        self._device = device
        for package in (runtime_core, import_module(f"runtime_core_{device}")):  # pip did this for the peers
            compileall.compile_dir(package.__path__[0], quiet=1)

    def run(self, runtime: str, model: Path, task: str, **settings: object) -> str:
        python = sys.executable if runtime == OURS else peer_python(self._work, runtime)
        job = {"model": str(model), "task": task, "device": self._device, "threads": default_threads(), **settings}
        command = [python, Path(__file__).parent / "runners" / RUNNERS[runtime]]
        environment = os.environ | {"CI": "true"}  # or GenAI's `import openvino` reports usage
        environment["RUNTIME_CORE_CACHE_DIR"] = str(self._work / "cache")
        job["spawned"] = time.monotonic()
        finished = subprocess.run([*command, json.dumps(job)], capture_output=True, text=True, env=environment)
        if finished.returncode and (runtime, model.stem) in _CANNOT_OPEN:
            return "{}"
        if finished.returncode:
            sys.exit(f"{runtime} failed on {model.name}:\n{finished.stderr[-2000:]}")
        return finished.stdout

    def round(self, model: Path, task: str, number: int) -> dict[str, dict[str, float]]:
        """Measure each runtime once, and return the figures by runtime. The order rotates from round to round."""
        fill_page_cache(model)
        first = number % len(RUNNERS)
        order = [*RUNNERS][first:] + [*RUNNERS][:first]
        left_out = "GenAI" if (task, self._device) == ("long", "cpu") else None
        return {runtime: {} if runtime == left_out else self._figures(runtime, model, task) for runtime in order}

    def _figures(self, runtime: str, model: Path, task: str) -> dict[str, float]:
        """Run a task with an empty disk cache. On OpenVINO, our short task is followed by a restart from that cache."""
        shutil.rmtree(self._work / "cache", ignore_errors=True)
        figures = {}
        ours = (runtime, task) == (OURS, "short")
        for each in (task, "restart") if ours and self._device == "openvino" else (task,):
            figures |= json.loads(self.run(runtime, model, each).splitlines()[-1])
            os.sync()  # so that no write-back runs beside the next process
        return figures | ({"bandwidth": self.bandwidth(), "file_bytes": model.stat().st_size} if ours else {})

    def bandwidth(self) -> float:
        """Measure the bytes a second at which the default number of threads read memory."""
        program = self._work / "bandwidth"
        subprocess.run(["cc", "-O2", Path(__file__).parent / "bandwidth.c", "-pthread", "-o", program], check=True)
        return float(subprocess.check_output([program, str(default_threads())]))

    def divergence(self, model: Path, reference: object = None) -> dict[str, float]:
        """The mean KL divergence from float32 transformers on this file, or from the model `reference`, by runtime.

        GenAI gives no logits. llama.cpp's figure is the better of flash attention on and off.
        """
        from tests.support.reference import PASSAGE, load_reference, mean_kl, reference_logits

        tokens = Tokenizer(model).encode(PASSAGE)[:384]
        output = self._work / "logits.npy"
        expected = reference_logits(reference or load_reference(model), tokens)

        def divergence_of(runtime: str, **settings: object) -> float:
            self.run(runtime, model, "logits", tokens=tokens, output=str(output), **settings)
            return mean_kl(expected, np.load(output))

        peer = min(divergence_of("llama.cpp", flash_attention=mode) for mode in (True, False))
        return {OURS: divergence_of(OURS), "llama.cpp": peer}

    def setting(self) -> str:
        machine = f"{host_device(priority=0).name}, {default_threads()} threads, Python {platform.python_version()}"
        peers = " and ".join(f"`{requirement}`" for requirement in PEERS.values())
        return f"{machine}. Device `{self._device}` with {self._detail()}, beside {peers}."

    def _detail(self) -> str:
        if self._device == "openvino":
            return f"OpenVINO {version('openvino')}"
        from runtime_core_cpu.library import instruction_sets

        return f"`{os.environ.get('RUNTIME_CORE_INSTRUCTIONS') or next(iter(instruction_sets()))}`"
