"""Checks a device's kernels against NumPy, times it on random weights, and writes a report. It needs no network."""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.accelerator.isolation import Failure, OutOfTime
from benchmarks.accelerator.plan import MODELS
from benchmarks.accelerator.run import Run
from benchmarks.random_model import FILE_TYPES
from benchmarks.shapes import SHAPES
from runtime_core.testing import CHECKS

_PROGRAM = "python -m benchmarks.accelerator"
_BATCH_SIZES = [1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128]  # a rate is likeliest to fall just past a power of two


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status, which is 1 if a check or a timing failed."""
    settings = parse(arguments)
    try:
        run = Run(settings)
    except Failure as failure:
        sys.exit(f"{failure.detail}{failure}")
    except OutOfTime:
        sys.exit("the time ran out before the device was open; raise --minutes")
    run.measure()
    print(settings.report.read_text("utf-8"))
    print(f"The report is in {settings.report}", file=sys.stderr)
    return int(bool(run.results.failures))


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__)
    add = parser.add_argument
    add("--device", required=True, help="such as cuda, cuda:1 or cann")
    add("--report", type=Path, default=Path("build/accelerator.md"), help="by default %(default)s")
    add("--minutes", type=_positive(float), default=7.5, help="the time budget; by default %(default)s")
    models = parser.add_mutually_exclusive_group().add_argument
    models("--models", nargs="*", type=_model, default=MODELS, metavar="SHAPE-TYPE", help="give none to only check")
    models("--model", help="a real model's folder or hub id, in place of random weights")
    add("--checks", default="", metavar="TEXT", help="run only the checks whose names hold this text")
    add("--rounds", type=_positive(int), default=4, help="the most for each timing; by default %(default)s")
    add("--prompt-tokens", nargs="+", type=_positive(int), default=[512, 4096], metavar="N")
    add("--new-tokens", type=_positive(int), default=128, metavar="N")
    add("--batch-sizes", nargs="+", type=_positive(int), default=_BATCH_SIZES, metavar="N")
    add("--max-step-tokens", type=_positive(int), metavar="N", help="by default, the runtime's own")
    add("--backend-option", action="append", type=_option, default=[], metavar="NAME=VALUE")
    add("--no-compile", dest="compile", action="store_false", help="run transformers without torch.compile")
    add("--bandwidth", type=_positive(float), metavar="GB/S", help="the memory's peak, which only CUDA reports")
    add("--patience", type=_positive(float), default=30, metavar="SECONDS", help="until a check or timing has hung")
    jobs = max(1, min(8, (os.cpu_count() or 1) // 2))
    add(
        "--jobs",
        type=_positive(int),
        default=jobs,
        help="how many checks, loads or parts of a file are under way at once",
    )
    add("--work", type=Path, default=Path(tempfile.gettempdir()), help="the folder for a model's file while in use")
    settings = parser.parse_args(arguments)
    if not any(settings.checks.lower() in check.name.lower() for check in CHECKS):
        parser.error(f"no check has {settings.checks!r} in its name; try operation, weights or model")
    for folder in (settings.work, settings.report.parent):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"{folder} cannot be made ({error.strerror}); give another --work or --report")
    for sweep in ("models", "prompt_tokens", "batch_sizes"):
        setattr(settings, sweep, list(dict.fromkeys(getattr(settings, sweep))))
    settings.backend_options = dict(settings.backend_option)
    settings.command = f"{_PROGRAM} {shlex.join(arguments)}"
    return settings


def _positive(kind: type):
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def _model(name: str) -> str:
    shape, _, file_type = name.rpartition("-")
    if shape not in SHAPES or file_type not in FILE_TYPES:
        remedy = f"join one of {', '.join(SHAPES)} and one of {', '.join(FILE_TYPES)}, as in 8B-F16"
        raise argparse.ArgumentTypeError(f"there is no model {name!r}; {remedy}")
    return name


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no value; write NAME=VALUE")
    return name, value
