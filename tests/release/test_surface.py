"""Every name, signature, flag and route of each release still works. Never edit a release's record to pass."""

import importlib
import json
from pathlib import Path

import pytest

from tests.release.surface import PUBLIC, describe_commands, describe_module, describe_routes

RECORDS = {commit: json.loads(Path(__file__).with_name(f"{commit}.json").read_text()) for commit in ["2cb7347"]}
CLUSTER = "runtime_core.server.cluster"

pytestmark = pytest.mark.parametrize("release", RECORDS)


def breaks(promised, today):
    found = []
    for subject, then in promised.items():
        if now := today.get(subject):
            found += [f"{subject} has lost {fact}" for fact in then["offers"] if fact not in now["offers"]]
            found += [f"{subject} now demands {fact}" for fact in now["demands"] if fact not in then["demands"]]
        else:
            found.append(f"{subject} is gone")
    return found


def subjects(release, prefix):
    chosen = {subject: facts for subject, facts in RECORDS[release].items() if subject.startswith(prefix)}
    assert chosen
    return chosen


def test_names_and_signatures(release):
    promised = {key: facts for key, facts in subjects(release, "runtime_core").items() if not key.startswith(CLUSTER)}
    today = {}
    for module in (name for name in promised if name.islower() and not name.endswith(")")):
        loaded = importlib.import_module(module)
        today |= describe_module(module, in_full=module.removeprefix("runtime_core") in PUBLIC)
        today[module]["offers"] = [name for name in promised[module]["offers"] if hasattr(loaded, name)]
    assert breaks(promised, today) == []


def test_the_clusters_names_and_signatures(release):
    pytest.importorskip("ray")
    assert breaks(subjects(release, CLUSTER), describe_module(CLUSTER, in_full=True)) == []


def test_commands_and_flags(release):
    assert breaks(subjects(release, "command "), describe_commands()) == []


def test_routes_and_their_fields(release):
    assert breaks(subjects(release, "route "), describe_routes()) == []
