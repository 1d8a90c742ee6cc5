"""Compiles each grammar once, and only after a trial in another process has shown that to be safe."""

import hashlib
import json
import logging
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from runtime_core.answers import schemas, trial
from runtime_core.answers.forms import Layout
from runtime_core.answers.grammar import write_grammar
from runtime_core.errors import OptionError, Overloaded
from runtime_core.options.answers import Function, Schema

if TYPE_CHECKING:
    import llguidance

log = logging.getLogger(__name__)

_REMEMBERED = 32  # grammars, each with its matcher or its error
_QUEUE_SECONDS = 5  # for a turn, so that a backlog of costly schemas does not outlast its clients for long
_WAIT_SECONDS = 30  # for a trial on a machine that is too busy to give it its CPU time
# Above llguidance's defaults, which an object of 500 optional properties exceeds.
_LIMITS: dict[str, Any] = {"max_items_in_row": 50_000, "step_max_items": 1_000_000, "initial_lexer_fuel": 10_000_000}
_LIMITS["step_lexer_fuel"] = 2_000_000  # with less, a choice among 300 tools fails in the middle of the answer
_TOO_COSTLY = f"it nests too deep, or needs over {trial.CPU_SECONDS} s or {trial.MEMORY_BYTES >> 30} GiB to compile"

_trials = threading.Semaphore(2)  # so that a flood of schemas leaves the model some of the cores


class GrammarCompiler:
    """Makes matchers for one vocabulary. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compiled: dict[bytes, Future[llguidance.LLMatcher]] = {}  # the longest unused first

    def matcher(
        self,
        layout: Layout,
        functions: Sequence[Function],
        schema: Schema | None,
        gbnf: str | None,
        tokenizer: Callable[[], "llguidance.LLTokenizer"],
    ) -> "llguidance.LLMatcher":
        """Return a new matcher at the start of the answer. Raises `OptionError` if its form cannot be enforced.

        `tokenizer` is slow at first, so it is called only once the grammar has passed its trial.
        """
        key = hashlib.sha256(ascii((layout, functions, schema, gbnf)).encode()).digest()
        own: Future[llguidance.LLMatcher] = Future()
        with self._lock:
            compiled = self._compiled[key] = self._compiled.pop(key, own)
            if len(self._compiled) > _REMEMBERED:
                del self._compiled[next(iter(self._compiled))]
        if compiled is own:
            try:
                own.set_result(_compile(_tried_grammar(layout, functions, schema, gbnf), tokenizer()))
            except BaseException as error:
                own.set_exception(error)
                if not isinstance(error, OptionError):  # it was no verdict on the grammar
                    with self._lock:
                        self._compiled.pop(key, None)
        if isinstance(refusal := compiled.exception(), OptionError):
            raise OptionError(refusal.cause, remedy=refusal.remedy)  # a new one, or its traceback would grow
        with self._lock:
            return compiled.result().deep_copy()


def _compile(grammar: str, tokenizer: "llguidance.LLTokenizer") -> "llguidance.LLMatcher":
    import llguidance

    limits = llguidance.LLParserLimits(**_LIMITS, verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the copies inherit the states that this builds
    for warning in matcher.get_grammar_warnings():
        log.info("a tool's schema is not enforced in full: %.200a", warning)
    return matcher


def cannot_enforce(what: str, error: str) -> OptionError:
    """Make an error of llguidance's, without its excerpt of our grammar, which would mean nothing to the user."""
    message = re.split(r"\n\s*\d+ \|", error)[0].replace("NoExtensionBias", "no text can satisfy it")
    cause = re.sub(r"^at \d+\(\d+\): | <non-verbose/>", "", message).replace(";", ",")[:300]
    return OptionError(f"{what} cannot be enforced ({cause})", remedy="correct or simplify it")


def _tried_grammar(layout: Layout, functions: Sequence[Function], schema: Schema | None, gbnf: str | None) -> str:
    from runtime_core.answers.gbnf import from_gbnf  # it imports llguidance, which only a constrained request needs

    try:
        grammar = from_gbnf(gbnf) if gbnf else write_grammar(layout, functions, schema)
        [error] = _errors_of([grammar])
        if error and functions:
            grammar = write_grammar(layout, _enforceable(layout, functions), schema)
            [error] = _errors_of([grammar])
    except RecursionError:
        error = _TOO_COSTLY
    if error:
        raise cannot_enforce("the grammar" if gbnf else "the tools" if schema is None else "the JSON schema", error)
    return grammar


def _enforceable(layout: Layout, functions: Sequence[Function]) -> list[Function]:
    """The functions, with each one's schema loosened as far as it needs. One that is strict is refused in its place."""
    current = list(functions)
    suspects = list(range(len(current)))
    alone = Layout(form=layout.form, must_call=True)
    for loosen in (schemas.without_patterns, schemas.only_the_names, None):
        errors = _errors_of([write_grammar(alone, [current[index]], None) for index in suspects])
        failed = {index: error for index, error in zip(suspects, errors, strict=False) if error}
        for index, error in failed.items():
            function = current[index]
            refusal = cannot_enforce(f"the schema of the tool {function.name}", error)
            if function.strict or error == _TOO_COSTLY or loosen is None:
                raise refusal
            log.info("%s, so it is loosened", refusal.cause)
            current[index] = replace(function, parameters=loosen(function.parameters))
        if not (suspects := list(failed)):
            break
    return current


def _errors_of(grammars: list[str]) -> list[str]:
    """Try the grammars, and return each one's error or "". The list ends at one that the trial did not survive."""
    job = json.dumps({"grammars": grammars, "limits": _LIMITS})
    if not _trials.acquire(timeout=_QUEUE_SECONDS):
        raise Overloaded("too many new schemas are being compiled at once", remedy="try again shortly")
    try:
        command = [sys.executable, trial.__file__]
        ended = subprocess.run(command, input=job, capture_output=True, text=True, timeout=_WAIT_SECONDS)
    except subprocess.TimeoutExpired:
        return [_TOO_COSTLY]
    finally:
        _trials.release()
    errors = [json.loads(line) for line in ended.stdout.splitlines()]
    if len(errors) < len(grammars) and "Traceback" in ended.stderr and "MemoryError" not in ended.stderr:
        raise RuntimeError(f"the trial of a grammar failed: {ended.stderr[-500:]}")
    return [*errors, _TOO_COSTLY][: len(grammars)]
