"""`kv_type`: a device stores KV in the type that was named, or is refused by name."""

import numpy as np
import pytest

from runtime_core import LLM, OptionError, inspect
from runtime_core.cli import main
from tests.support.fixtures import BACKENDS
from tests.support.reference import reference_logits

TOKENS = list(range(5, 105))
needs_cpu = pytest.mark.skipif("cpu" not in BACKENDS, reason="it needs the plugin cpu")


def test_every_backend_can_store_float32(backend, tiny, tiny_reference):
    options = {} if backend == "numpy:CPU" else {"activations": "f32"}
    with LLM(tiny, device=backend, kv_type="F32", backend_options=options) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(tiny_reference, TOKENS), atol=2e-4)


def test_a_backend_without_q8_0_is_refused_by_name(backend, tiny):
    if backend == "cpu:CPU":
        return LLM(tiny, device=backend, kv_type="q8_0").close()
    for ask in (LLM, inspect):
        with pytest.raises(OptionError, match=f"{backend} cannot store KV as q8_0; leave kv_type"):
            ask(tiny, device=backend, kv_type="q8_0")


@needs_cpu
def test_every_part_of_a_split_must_have_the_type(tiny):
    with pytest.raises(OptionError, match="numpy:CPU cannot store KV as q8_0"):
        LLM(tiny, device="cpu=1,numpy", kv_type="q8_0")


@needs_cpu
def test_q8_0_fits_more_tokens_in_the_same_bytes(tiny):
    def context(kv_type):
        with LLM(tiny, device="cpu", kv_type=kv_type, kv_cache_bytes=100_000) as llm:
            return llm.ctx_size

    assert context("q8_0") > context("f16") > context("f32")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_type": "q4_0"}, "kv_type is 'q4_0'; choose from: f16, f32, q16, q8_0"),
        ({"kv_type": 8}, "kv_type is 8"),
        ({"kv_type": "f32", "backend_options": {"kv_type": "f16"}}, "give only one"),
    ],
)
def test_a_wrong_type_is_refused_before_the_model_is_opened(settings, message):
    with pytest.raises(OptionError, match=message):
        LLM("missing.gguf", **settings)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-ctk", "f32", "-ctv", "f32"], 0, ""),
        (["--kv-type", "q8_0"], 1, "cannot store KV as q8_0"),
        (["-ctk", "q8_0", "-ctv", "f16"], 2, "keys and values are stored in the same type"),
    ],
)
def test_the_flags(flags, status, message, tiny, capsys):
    assert main(["run", str(tiny), "--device", "numpy", "-p", "Hello", "-n", "2", *flags]) == status
    assert message in capsys.readouterr().err
