"""Large sweeps run in part, unless RUNTIME_CORE_TEST_EVERYTHING is set."""

import os

EVERYTHING = bool(os.environ.get("RUNTIME_CORE_TEST_EVERYTHING"))


def sweep(cases, *, usually):
    cases = list(cases)
    assert set(usually) <= set(cases)
    return cases if EVERYTHING else usually
