"""Times one stage. Its contenders stay loaded, each in a process of its own, and take turns case by case."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.accelerator.contenders import Ours, Runtime
from benchmarks.accelerator.isolation import Failure, Isolated
from benchmarks.accelerator.plan import TRANSFORMERS, Case, Contender, Model
from benchmarks.accelerator.results import Results, StageResults


class StageTimer:
    """After `until`, on the clock `time.monotonic`, no further round begins and no failed process is replaced."""

    def __init__(
        self,
        results: Results,
        found: StageResults,
        *,
        source: str,
        until: float,
        isolate: Callable[[Callable], Isolated],
        save: Callable[[], None],
    ) -> None:
        self._results = results
        self._settings = results.settings
        self._found = found
        self._stage = found.stage
        self._source = source
        self._until = until
        self._isolate = isolate
        self._save = save

    def run(self, contenders: list[Contender]) -> None:
        with contextlib.ExitStack() as stack:
            running = {each: stack.enter_context(self._isolate(self._maker(each))) for each in contenders}
            with ThreadPoolExecutor(self._settings.jobs) as threads:
                list(threads.map(self._load, running, running.values()))
            for number in range(self._settings.rounds):
                if number and time.monotonic() > self._until:
                    break
                for case in next(iter(self._stage.cases.values())):
                    for contender in contenders[:: -1 if number % 2 else 1]:
                        self._time(contender, running[contender], case, number)

    def _maker(self, contender: Contender) -> Callable[[], Runtime]:
        device = self._results.machine.device
        if contender == TRANSFORMERS:
            return partial(_transformers, self._stage.model, device, self._settings.compile)
        cases = self._stage.cases[contender]
        step_tokens = self._settings.max_step_tokens
        return partial(
            Ours,
            self._source,
            device=device,
            ctx_size=max(case.prompt + case.steps + 1 for case in cases),
            max_sequences=max(self._settings.batch_sizes),
            backend_options=self._settings.backend_options | contender.options,
            draft=contender.draft,
            **({"max_step_tokens": step_tokens} if step_tokens else {}),
        )

    def _load(self, contender: Contender, process: Isolated) -> None:
        started = time.monotonic()
        try:
            process.start()
        except Failure as failure:
            self._found.left_out[contender] = "it failed to load"
            self._results.failures.append((f"{self._stage.title}, {contender.name}, loading", failure))
        else:
            self._found.notes.setdefault(f"Start of {contender.name}", f"{time.monotonic() - started:.1f} s")

    def _time(self, contender: Contender, process: Isolated, case: Case, number: int) -> None:
        found = self._found
        if case not in self._stage.cases[contender] or (contender, case) in found.failed:
            return
        if contender not in found.left_out and not process.running:
            if time.monotonic() > self._until:
                found.left_out[contender] = "there was no time to load it again after its failure"
            else:
                self._load(contender, process)
        if contender in found.left_out:
            return
        try:
            rate = process.call("rate", case, number, slow=contender == TRANSFORMERS)
            if contender != TRANSFORMERS:
                found.notes[f"Counters of {contender.name}"] = process.call("counters")
            found.rates.setdefault((contender, case), []).append(rate)
        except Failure as failure:
            found.failed.add((contender, case))
            self._results.failures.append((f"{self._stage.title}, {contender.name}, {case.name}", failure))
        self._save()


def _transformers(model: Model, device: str, compiled: bool) -> Runtime:
    from benchmarks.accelerator.peer import Transformers  # only its own process needs torch

    return Transformers(model, device, compiled=compiled)
