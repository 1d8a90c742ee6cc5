"""The stand-in's functions, and the plugin's calls to them, against the installed libraries' own."""

import contextlib
import inspect
import re

import pytest

from runtime_core import LLM
from runtime_core.testing.tiny import random_tokens

cupy = pytest.importorskip("cupy")
from plugins.cuda.tests.standin import cupy_api  # noqa: E402
from plugins.cuda.tests.standin.install import REPLACED, functions_of  # noqa: E402

REAL = {(module, name): getattr(module, name) for module, kind in REPLACED for name in functions_of(kind)}
CLASSES = {"Stream": cupy.cuda.Stream, "Module": cupy.cuda.Module, "Function": cupy.cuda.Function}
HAS_DRIVER = cupy.cuda.runtime.driverGetVersion() > 0


def real_parameters(function):
    """Cython gives them in the first line of the docstring."""
    listed = re.search(r"\((.*)\)", function.__doc__.splitlines()[0])[1]
    listed = re.sub(r"\[.*\]", "", listed)
    return [re.split("[:=]", each)[0].split()[-1].lstrip("*") for each in listed.split(",") if each]


def own_parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize(("module", "kind"), REPLACED, ids=[kind.__name__ for _, kind in REPLACED])
def test_the_stand_ins_have_the_real_parameters(module, kind):
    own = {name: own_parameters(getattr(kind, name)) for name in functions_of(kind)}
    assert own == {name: real_parameters(REAL[module, name]) for name in own}


def test_the_stand_in_classes_have_the_real_parameters():
    assert own_parameters(cupy_api.Stream) == list(inspect.signature(CLASSES["Stream"]).parameters)[:2]
    for name in ("load", "get_function"):
        assert own_parameters(getattr(cupy_api.Module, name)) == real_parameters(getattr(CLASSES["Module"], name))[1:]


@pytest.mark.skipif(HAS_DRIVER, reason="with a driver, the real functions would act on made-up handles")
def test_the_real_functions_accept_every_call_of_the_plugin(machine, narrow, monkeypatch):
    """Each converts its arguments before it finds that there is no driver, so a slip is a TypeError or an overflow."""
    tried = set()

    def both(name, real, standin):
        def call(*arguments):
            tried.add(name)
            with contextlib.suppress(RuntimeError):
                real(*(0, *arguments[1:]) if name in ("gemmEx", "destroy") else arguments)  # cuBLAS reads its handle
            return standin(*arguments)

        return call

    for (module, name), real in REAL.items():
        monkeypatch.setattr(module, name, both(name, real, getattr(module, name)))

    def launch(_, grid, block, args, shared_mem, stream):
        function, stream = CLASSES["Function"].__new__(CLASSES["Function"]), CLASSES["Stream"](null=True)
        function(grid, block, args, shared_mem, stream)

    monkeypatch.setattr(cupy_api.Function, "__call__", both("launch", launch, cupy_api.Function.__call__))
    for pool in ("vmm", "buffer"):
        with LLM(narrow, device="cuda", backend_options={"pool": pool}) as llm:
            llm.generate(random_tokens(130), max_tokens=4, ignore_eos=True)
    assert tried == {"launch", *(name for _, name in REAL)}
    with pytest.raises(TypeError):
        launch(None, (1,), (32,), (object(),), 0, None)
