"""The mmproj files of llama.cpp's own converter. `nox -s llama_cpp` fetches its source, and runs these."""

import os
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from runtime_core import LLM
from runtime_core.formats.tower_files import Mmproj
from runtime_core.vision.towers import TOWERS
from tests.support.vision import SEEING, Reference, save_seeing
from tests.test_towers import assert_answers_as

SOURCE = os.environ.get("RUNTIME_CORE_TEST_LLAMA_CPP")
# What an mmproj has no key for, or llama.cpp's converter leaves out, and so is otherwise that of the real models.
UNSTATED = {"max_soft_tokens": 70, "min_pixels": 4 * 64, "max_pixels": 60 * 64}


@pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
@pytest.mark.parametrize("name", SEEING)
def test_a_converted_tower_gives_transformers_logits(name, tmp_path, monkeypatch):
    folder, path = save_seeing(tmp_path / "model", name), tmp_path / "mmproj.gguf"
    if name == "Gemma 3":  # as the published files have it, which is all that the converter knows
        tensors = load_file(folder / "model.safetensors")
        published = {key.replace("vision_tower.", "vision_tower.vision_model."): x for key, x in tensors.items()}
        save_file(published, folder / "model.safetensors", metadata={"format": "pt"})
        with LLM(folder, device="numpy") as llm:
            assert_answers_as(Reference(folder, name), llm)
    command = [sys.executable, "convert_hf_to_gguf.py", folder, "--mmproj", "--outtype", "f32", "--outfile", path]
    subprocess.run(command, cwd=SOURCE, check=True)
    monkeypatch.setattr(Mmproj, "misfit", lambda self, model: None)  # so that the folder's decoder can take it
    for tower in TOWERS.values():
        monkeypatch.setattr(tower, "defaults", tower.defaults | UNSTATED)
    with LLM(folder, device="numpy", mmproj=path) as llm:
        assert_answers_as(Reference(folder, name), llm)
