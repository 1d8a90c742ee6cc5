"""Compiled models on disk."""

import os
import shutil

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core_openvino import kernel_caches
from runtime_core_openvino.vendor import ov
from tests.support.convert import quantised, write_gguf
from tests.support.families import HYBRIDS
from tests.support.processes import python
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import edit_json, random_tokens, save_tiny

TOKENS = random_tokens(40)
EXACT = {"activations": "f32", "kv_type": "f32"}


@pytest.fixture
def start(empty_cache, monkeypatch):
    """Loads a model, and gives its logits and the number of compiles that it took."""
    kernel_caches.turn_off_process_wide_cache()  # it compiles a tiny model, once in a process
    compiles, compile_model = [], ov.Core.compile_model
    monkeypatch.setattr(ov.Core, "compile_model", lambda *given: compiles.append(1) or compile_model(*given))

    def load(model, threads=1, **options):
        compiles.clear()
        with LLM(model, device="openvino:CPU", threads=threads, backend_options=options) as llm:
            return llm.logits(TOKENS), len(compiles)

    return load


@pytest.mark.parametrize("options", [{}, EXACT, {"shapes": "static"}], ids=str)
@pytest.mark.parametrize("stored", ["Q4_0", "F16"])
def test_a_second_start_compiles_nothing_and_gives_the_same_bits(stored, options, start, tiny, tmp_path):
    path = write_gguf(tiny, tmp_path / "model.gguf", encode=quantised(stored))
    first, compiles = start(path, **options)
    second, again = start(shutil.copy(path, tmp_path / "moved.gguf"), **options)
    assert (compiles, again) == (1, 0)
    np.testing.assert_array_equal(first, second)


def test_a_model_with_recurrent_layers_is_imported_too(start, tmp_path):
    folder = save_tiny(tmp_path / "hybrid", **HYBRIDS["Qwen3.5"])
    (first, compiles), (second, again) = start(folder), start(folder)
    assert (compiles, again) == (1, 0)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, reference_logits(load_reference(folder), TOKENS), atol=0.02)  # KV has 16 bits


def test_other_precisions_compile_again_but_other_threads_do_not(start, tiny):
    assert [start(tiny, **options)[1] for options in ({}, {"kv_type": "f32"}, EXACT, {"threads": 2})] == [1, 1, 1, 0]


def test_a_model_replaced_under_the_same_name_size_and_time_is_noticed(start, tiny_copy, tmp_path):
    weights = tiny_copy / "model.safetensors"
    start(tiny_copy, **EXACT)
    before = weights.stat()
    weights.write_bytes((save_tiny(tmp_path / "other", seed=1) / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    for change in ({}, {"rms_norm_eps": 0.1}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}):
        edit_json(tiny_copy / "config.json", **change)
        logits, compiles = start(tiny_copy, **EXACT)
        np.testing.assert_allclose(logits, reference_logits(load_reference(tiny_copy), TOKENS), atol=5e-4)
        assert compiles == 1


def test_damaged_weights_are_compiled_again(start, tiny, empty_cache, caplog):
    """OpenVINO itself would import them."""
    first, _ = start(tiny)
    (entry,) = empty_cache.entries()
    with entry.open("r+b") as file:
        file.seek(entry.stat().st_size // 2)
        file.write(b"\x55" * 64)
    np.testing.assert_array_equal(start(tiny)[0], first)
    assert ("is damaged" in caplog.text, start(tiny)[1]) == (True, 0)


def test_an_entry_that_openvino_refuses_is_replaced(start, tiny, empty_cache, caplog):
    start(tiny)
    key = next(iter(empty_cache.entries())).name.rpartition("-")[0]
    empty_cache.clear()
    empty_cache.store(key, 4, lambda folder: (folder / "new").write_bytes(b"junk" * 99) and folder / "new")
    assert [start(tiny)[1], start(tiny)[1], "refused the cached model" in caplog.text] == [1, 0, True]


def test_a_write_that_fails_halfway_saves_nothing_and_harms_nothing(tiny, empty_cache):
    script = """
import resource, sys
from runtime_core import LLM
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
print(len(LLM(sys.argv[1], device="openvino:CPU").logits([5, 6])))
"""
    finished = python("-c", script, tiny)
    assert (finished.stdout, "is not saved" in finished.stderr, empty_cache.entries()) == ("2\n", True, {})


def test_a_bound_of_zero_turns_it_off(start, tiny, empty_cache, monkeypatch):
    monkeypatch.setenv("RUNTIME_CORE_CACHE_BYTES", "0")
    assert [start(tiny)[1], start(tiny)[1], empty_cache.folder.exists()] == [1, 1, False]
