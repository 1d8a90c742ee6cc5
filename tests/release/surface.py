"""Describes what programs can rely on: names, signatures, flags and routes.

Each subject "offers" facts that must stay true, and "demands" things of its callers, which must not grow.
To record a release, run this file with that release installed: `python surface.py > COMMIT.json`.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import json
import pkgutil
import textwrap

import typer
from fastapi.testclient import TestClient

import runtime_core
from runtime_core.cli import app
from runtime_core.server import Service, create_app

PUBLIC = ["", ".errors", ".backend", ".backend.hooks", ".graph", ".graph.ops", ".testing", ".server", ".server.cluster"]
ROUTE_PREFIXES = ["", "/v3/v1"]  # under which OpenAI's routes also answer, though the schema leaves them out


def entry(offers=(), demands=()):
    return {"offers": sorted(set(offers)), "demands": sorted(set(demands))}


def describe_module(name, *, in_full):
    """Its exported names, and for a public module what each of them is."""
    module = importlib.import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
    names = getattr(module, "__all__", None) or [key for key in own if not key.startswith("_")]
    subjects = {name: entry(names)}
    for key in names if in_full else ():
        value = getattr(module, key)
        if inspect.isclass(value):
            subjects |= _describe_class(f"{name}.{key}", value)
        elif inspect.isfunction(value):
            subjects[f"{name}.{key}()"] = _describe_call(value)
    return subjects


def describe_commands():
    subjects = {}
    for name, command in typer.main.get_command(app).commands.items():
        spellings = {flag: each for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        defaults = [f"{flag}={each.default!r}" for flag, each in spellings.items() if each.default is not None]
        subjects[f"command {name}"] = entry([*spellings, *defaults], [p.name for p in command.params if p.required])
    with contextlib.suppress(ImportError):  # the first release has neither
        from runtime_core.cli import spellings as others
        from runtime_core.cli import variables

        meanings = [f"{flag}={ours}" for flag, ours in (others.SAME_AS | others.FILE_FOR).items()]
        subjects["command spellings"] = entry(
            [*meanings, *others.MODEL_FLAGS, *others.HUB_FILE_FLAGS, *others.NOT_NEEDED]
        )
        subjects["command variables"] = entry(variables.PREFIX + name for name in variables.PARAMETERS)
    return subjects


def describe_routes():
    """Every route that answers, and the fields of its body."""
    server = create_app(Service())
    schema = server.openapi()
    routes = {("GET", "/"): {}, ("GET", "/openapi.json"): {}}
    for path, methods in schema["paths"].items():
        aliases = [prefix + path.removeprefix("/v1") for prefix in ROUTE_PREFIXES if path.startswith("/v1/")]
        routes |= {(method.upper(), each): route for each in (*aliases, path) for method, route in methods.items()}
    subjects, client = {}, TestClient(server, base_url="http://localhost")
    for (method, path), route in routes.items():
        if client.request(method, path).status_code not in (404, 405):
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            body = schema["components"]["schemas"].get(body.get("$ref", "").rpartition("/")[2], {})
            subjects[f"route {method} {path}"] = entry(body.get("properties", ()), body.get("required", ()))
    return subjects


def _describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("runtime_core")]
    members = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base), *_attributes(base))}
    members = {key for key in members if not key.startswith("_") or key in ("__call__", "__enter__", "__iter__")}
    bases = [f"is a {base.__name__}" for base in kind.__mro__[1:-1]]
    subjects = {name: entry([*members, *bases] if not issubclass(kind, enum.Enum) else members, _abstract(kind))}
    if any("__init__" in vars(base) for base in ours) and not issubclass(kind, enum.Enum):
        subjects[f"{name}()"] = _describe_call(kind)
    for key in members:
        method = getattr(kind, key, None)
        if inspect.isfunction(method) or inspect.ismethod(method):
            subjects[f"{name}.{key}()"] = _describe_call(method)
    return subjects


def _abstract(kind):
    return getattr(kind, "__abstractmethods__", ())


def _attributes(kind):
    """The attributes that its methods set on `self`."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stored if getattr(node.value, "id", None) == "self"]


def _describe_call(function):
    offers, demands = [], []
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            offers.append("*" if each.kind is each.VAR_POSITIONAL else "**")
            continue
        offers += [each.name] if each.kind is each.KEYWORD_ONLY else [each.name, f"{each.name} at {index}"]
        if each.default is each.empty:
            demands.append(each.name)
        elif isinstance(each.default, int | float | str | None):
            offers.append(f"{each.name}={each.default!r}")
    return entry(offers, demands)


if __name__ == "__main__":
    public = [f"runtime_core{name}" for name in PUBLIC]
    walked = pkgutil.walk_packages(runtime_core.__path__, "runtime_core.")
    packages = [each.name for each in walked if each.ispkg and hasattr(importlib.import_module(each.name), "__all__")]
    found = describe_commands() | describe_routes()
    for module in (*packages, "runtime_core.llm", "runtime_core.reports", *public):
        found |= describe_module(module, in_full=module in public)
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(found[key])}" for key in sorted(found)) + "\n}")
