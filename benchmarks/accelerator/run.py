"""One run: the checks and then the stages, within the time budget, with the report kept up to date."""

import contextlib
import dataclasses
import itertools
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.accelerator.accuracy import Accuracy
from benchmarks.accelerator.conformance import Checker, run_isolated
from benchmarks.accelerator.isolation import Failure, Isolated, OutOfTime
from benchmarks.accelerator.machine import Probe
from benchmarks.accelerator.plan import TRANSFORMERS, Contender, Model, make_plan
from benchmarks.accelerator.report import render
from benchmarks.accelerator.results import Results, StageResults
from benchmarks.accelerator.timing import StageTimer
from benchmarks.accelerator.traffic import Traffic
from benchmarks.random_model import file_bytes, write_random_model
from runtime_core import Error
from runtime_core.errors import format_bytes
from runtime_core.testing import CHECKS

_CHECKS_SHARE = 0.5  # of the budget, at most
_ROOM = 1.4  # times its weights, for a contender's KV, scratch and context


class Run:
    """The constructor raises `Failure` or `OutOfTime` if the device cannot be opened."""

    def __init__(self, settings: Namespace) -> None:
        self._settings = settings
        self._started = time.monotonic()
        self._deadline = self._started + 60 * settings.minutes
        self._warnings: set[str] = set()
        with self._isolate(partial(Probe, settings.device, settings.backend_options)) as probe:
            machine = probe.call("describe")
        if settings.bandwidth:
            machine = dataclasses.replace(machine, bandwidth=1e9 * settings.bandwidth)
        checks = dict.fromkeys(check.name for check in CHECKS if settings.checks.lower() in check.name.lower())
        stages = list(map(StageResults, make_plan(settings, machine.options)))
        self.results = Results(settings, machine, checks, stages, warnings=self._warnings)

    def measure(self) -> None:
        try:
            self._save()
            self._check()
            with contextlib.suppress(OutOfTime):
                for model, stages in itertools.groupby(self.results.stages, lambda found: found.stage.model):
                    self._measure_model(model, list(stages))
            self.results.finished = True
        finally:
            self._save()

    def _check(self) -> None:
        results, settings = self.results, self._settings
        self._say(f"{len(results.checks)} checks on {results.machine.device}")
        make = partial(Checker, results.machine.device, settings.backend_options)
        deadline = self._started + 60 * settings.minutes * (_CHECKS_SHARE if results.stages else 1)
        for outcome in run_isolated(list(results.checks), partial(self._isolate, make, deadline), settings.jobs):
            results.checks[outcome.name] = outcome
            if outcome.status == "failed":
                results.failures.append((outcome.name, Failure(outcome.reason, outcome.traceback)))
                self._say(f"failed: {outcome.name}: {outcome.reason}")
            self._save()

    def _measure_model(self, model: Model, stages: list[StageResults]) -> None:
        obstacle = self._obstacle_to_model(model)
        for found in stages:
            reasons = {each: obstacle or self._obstacle_to(each) for each in found.stage.cases}
            found.left_out = {contender: reason for contender, reason in reasons.items() if reason}
        if not (stages := [found for found in stages if len(found.left_out) < len(found.stage.cases)]):
            return
        if time.monotonic() > self._deadline:
            raise OutOfTime
        try:
            with self._file_of(model) as source:
                traffic = Traffic.of(source)
                for found in stages:
                    found.traffic = traffic
                    self._time(found, source)
        except (Error, OSError) as error:
            self.results.failures.append((model.name, Failure(str(error))))
            for found in stages:
                found.left_out = dict.fromkeys(found.stage.cases, "its file could not be had")
            return
        if not model.shape and not self._obstacle_to(TRANSFORMERS):
            self._compare_logits(model)

    def _obstacle_to_model(self, model: Model) -> str | None:
        if not model.shape:
            return None
        needed = file_bytes(model.shape, model.file_type)
        disk = shutil.disk_usage(self._settings.work).free
        for place, free in (("the device", self.results.machine.free_bytes), ("the folder --work", disk)):
            if needed > free:
                return f"it takes {format_bytes(needed)}, and {place} has {format_bytes(free)} free"
        return None

    def _obstacle_to(self, contender: Contender) -> str | None:
        machine = self.results.machine
        if contender == TRANSFORMERS:
            needed = ["torch", "transformers", *(["torch_npu"] if machine.device.startswith("cann:") else [])]
            return next((f"{name} is not installed" for name in needed if not find_spec(name)), None)
        lacking = (name for name in contender.options if name not in machine.options)
        return next((f"{machine.device} has no option {name}" for name in lacking), None)

    @contextlib.contextmanager
    def _file_of(self, model: Model) -> Iterator[str]:
        if not model.shape:
            yield model.name
            return
        self._say(f"writing {model.name}")
        with tempfile.TemporaryDirectory(dir=self._settings.work) as folder:
            path = Path(folder, f"{model.name}.gguf")
            yield str(write_random_model(path, model.shape, model.file_type, parts=self._settings.jobs))

    def _time(self, found: StageResults, source: str) -> None:
        self._say(f"timing {found.stage.title}")
        now = time.monotonic()
        stages_left = len(self.results.stages) - self.results.stages.index(found)
        until = now + (self._deadline - now) / min(3, stages_left)
        timer = StageTimer(self.results, found, source=source, until=until, isolate=self._isolate, save=self._save)
        contenders = [each for each in found.stage.cases if each not in found.left_out]
        found.alternated = len(contenders) * _ROOM * found.traffic.stored <= self.results.machine.free_bytes
        for together in [contenders] if found.alternated else [[each] for each in contenders]:
            timer.run(together)

    def _compare_logits(self, model: Model) -> None:
        make = partial(Accuracy, model, self.results.machine.device, self._settings.backend_options)
        try:
            with self._isolate(make) as accuracy:
                self.results.divergences = accuracy.call("divergences", slow=True)
        except Failure as failure:
            self.results.failures.append((f"{model.name}, KL divergence", failure))

    def _isolate(self, make: Callable, deadline: float | None = None) -> Isolated:
        patience = self._settings.patience
        return Isolated(make, deadline=deadline or self._deadline, patience=patience, warn=self._warnings.add)

    def _save(self) -> None:
        """Replace the report in one move, so that a kill never leaves half of one."""
        self.results.seconds = time.monotonic() - self._started
        path = self._settings.report
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(render(self.results), "utf-8")
        unfinished.replace(path)

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {text}", file=sys.stderr)
