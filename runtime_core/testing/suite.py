"""All the checks, and a runner for use without pytest."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal
from unittest import SkipTest, mock

from runtime_core.errors import Error, OptionError
from runtime_core.testing.models import model_checks
from runtime_core.testing.operations import operation_checks
from runtime_core.testing.reuse import reuse_checks
from runtime_core.testing.subject import Subject


@dataclass(frozen=True)
class Check:
    """Calling it raises `AssertionError` or `Error` on a failure, and `unittest.SkipTest` for an honest refusal."""

    name: str
    run: Callable[[Subject], None]

    def __call__(self, subject: Subject) -> None:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            mock.patch.dict(os.environ, RUNTIME_CORE_CACHE_DIR=folder),  # the user's cache is not for throwaway models
        ):
            self.run(subject)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "skipped", "failed"]
    reason: str = ""


CHECKS = tuple(Check(*entry) for group in (operation_checks, model_checks, reuse_checks) for entry in group())


def run_checks(subject: Subject, only: str = "") -> Iterator[Outcome]:
    """The checks whose names hold `only`, one by one."""
    chosen = [check for check in CHECKS if only.lower() in check.name.lower()]
    if not chosen:
        groups = ", ".join(dict.fromkeys(check.name.partition(":")[0] for check in CHECKS))
        raise OptionError(f"no check has {only!r:.60} in its name", remedy=f"try one of: {groups}")
    for check in chosen:
        try:
            check(subject)
        except SkipTest as skip:
            yield Outcome(check.name, "skipped", str(skip))
        except OptionError:  # the caller's slip, which would fail every check alike
            raise
        except Exception as error:
            kind = "" if isinstance(error, AssertionError | Error) else f"{type(error).__name__}: "
            yield Outcome(check.name, "failed", str(Error(f"{kind}{error}")))
        else:
            yield Outcome(check.name, "passed")
