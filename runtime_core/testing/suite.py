"""All the checks, and a runner for use without pytest."""

import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal
from unittest import SkipTest, mock

from runtime_core.errors import Error, OptionError
from runtime_core.testing.models import model_checks
from runtime_core.testing.operations import operation_checks
from runtime_core.testing.reuse import reuse_checks
from runtime_core.testing.subject import Subject
from runtime_core.testing.support import Refused, Support


@dataclass(frozen=True)
class Check:
    """One named check. Call it with a `Subject`.

    It raises `AssertionError` or `Error` on a failure, and `unittest.SkipTest` if the device refuses what it needs.
    A check of an operation returns whether the device ran it natively or decomposed.
    """

    name: str
    run: Callable[[Subject], Support | None]

    def __call__(self, subject: Subject) -> Support | None:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            mock.patch.dict(os.environ, RUNTIME_CORE_CACHE_DIR=folder),  # the user's cache is not for throwaway models
        ):
            return self.run(subject)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "skipped", "failed"]
    reason: str = ""
    support: Support | None = None  # for a check of an operation or a weight type
    traceback: str = ""  # of an exception that the plugin raised


CHECKS = tuple(Check(*entry) for group in (operation_checks, model_checks, reuse_checks) for entry in group())


def run_checks(subject: Subject, only: str = "") -> Iterator[Outcome]:
    """Run the checks whose names contain `only`, and yield the outcome of each."""
    chosen = [check for check in CHECKS if only.lower() in check.name.lower()]
    if not chosen:
        groups = ", ".join(dict.fromkeys(check.name.partition(":")[0] for check in CHECKS))
        raise OptionError(f"no check has {only!r:.60} in its name", remedy=f"try one of: {groups}")
    for check in chosen:
        try:
            support = check(subject)
        except SkipTest as skip:
            yield Outcome(check.name, "skipped", str(skip), "refused" if isinstance(skip, Refused) else None)
        except OptionError:  # the caller's slip, which would fail every check alike
            raise
        except Exception as error:
            kind = "" if isinstance(error, AssertionError | Error) else f"{type(error).__name__}: "
            yield Outcome(check.name, "failed", str(Error(f"{kind}{error}")), traceback=_traceback_of(error))
        else:
            yield Outcome(check.name, "passed", support=support)


def _traceback_of(error: Exception) -> str:
    """The traceback of the exception behind a failure. Wrong numbers and clear refusals have none worth showing."""
    raised = error.__cause__ if isinstance(error, AssertionError | Error) else error
    return "".join(traceback.format_exception(raised)) if raised else ""
