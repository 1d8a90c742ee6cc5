import gc
import logging
import os
import shutil
import sys
import types
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from hypothesis import settings

from runtime_core import LLM
from runtime_core.backend import DiskCache, discovery, host
from tests.support.probe import Probe

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

ACCELERATORS = {"cann", "cuda"}  # their own tests give them a stand-in device
BACKENDS = sorted(entry_points(group="runtime_core.backends").names - ACCELERATORS)
# The options that turn a backend's deliberate rounding off, so that a test can tell a fault from rounding.
EXACT = {name: {"activations": "f32", "kv_type": "f32"} for name in ("cpu", "openvino")}
_entry_points_once = cache(entry_points)
_CGROUP_MEMORY = list(host._cgroup_memory())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported modules stay to the end, so no search for garbage need go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _without_wasted_work(request, monkeypatch):
    """Plugins and the cgroup's limits are read once, except by their own tests.

    Models get one thread, since a second spins while other tests hold its core. Closing one does not trim this
    process's large heap, since the tests of that run in fresh processes.
    """
    monkeypatch.setattr("runtime_core.engine.worker.trim_heap", lambda ended_threads: None)
    if "cgroup" not in request.fixturenames:
        monkeypatch.setattr(host, "_cgroup_memory", lambda: _CGROUP_MEMORY)
    if "install_plugin" not in request.fixturenames:
        monkeypatch.setattr(discovery, "entry_points", _entry_points_once)
    if not request.node.get_closest_marker("all_threads"):
        for module in ("llm", "testing.subject"):
            monkeypatch.setattr(f"runtime_core.{module}.default_threads", lambda: 1)


@pytest.fixture(autouse=True)
def _with_logging_restored():
    """A command that runs in this process sets the logger's level and handler, which must not reach later tests."""
    logger = logging.getLogger("runtime_core")
    level, handlers = logger.level, list(logger.handlers)
    yield
    logger.setLevel(level)
    logger.handlers = handlers


@pytest.fixture(autouse=True, scope="session")
def _apart_from_the_users_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("RUNTIME_CORE_") and not name.startswith("RUNTIME_CORE_TEST_"):
                patch.delenv(name)
        patch.setenv("RUNTIME_CORE_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        yield
    shutil.rmtree(folder)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_CORE_CACHE_DIR", str(tmp_path / "cache"))
    return DiskCache()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return f"{request.param}:CPU"


@pytest.fixture
def exact(backend):
    """The keywords of `LLM` for each installed backend, in float32 throughout."""
    return {"device": backend, "backend_options": EXACT.get(backend.partition(":")[0])}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Made by transformers, which the sessions of the accelerators' plugins do without."""
    pytest.importorskip("transformers")
    from tests.support.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_gguf(tiny, tmp_path_factory):
    from tests.support.convert import write_gguf

    return write_gguf(tiny, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny_reference(tiny):
    from tests.support.reference import load_reference

    return load_reference(tiny)


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    """For a test to edit."""
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.fixture
def llm(tiny, exact):
    with LLM(tiny, **exact) as loaded:
        yield loaded
        stats = loaded.stats()
        assert (stats["kv"]["used_blocks"], stats["requests"]) == (0, {"running": 0, "waiting": 0})


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a plugin for one test, as pip would: from source text, or from a module's attributes."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    modules = []

    def install(name, source="", **attributes):
        module = f"plugin{len(modules)}"
        modules.append(module)
        (site / f"{module}.py").write_text(source)
        (info := site / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[runtime_core.backends]\n{name} = {module}\n")
        os.utime(site, ns=(0, len(modules)))  # Python lists a folder again only if its time has changed
        if attributes:
            sys.modules[module] = types.ModuleType(module)
            vars(sys.modules[module]).update(attributes)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def probe(install_plugin):
    """The opened device of the backend "probe"."""
    device = Probe()
    install_plugin("probe", **device.plugin())
    return device
