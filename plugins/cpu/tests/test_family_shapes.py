"""The benchmark's cut-down shapes are models that load, with a kernel for every operation."""

import pytest

from benchmarks.families.shapes import SHAPES
from benchmarks.random_model import file_bytes, write_random_model
from runtime_core.backend import DeviceOptions
from runtime_core.formats import open_checkpoint
from runtime_core.models import DecoderConfig, build_decoder
from runtime_core_cpu.device import CpuDevice
from tests.support.sweeps import sweep


@pytest.mark.parametrize("name", SHAPES)
def test_a_file_is_about_a_gigabyte(name):
    assert 0.7e9 < file_bytes(SHAPES[name], SHAPES[name].file_type) < 1.1e9


@pytest.mark.parametrize("name", sweep(SHAPES, usually=["gpt-oss-20b"]))
def test_every_operation_is_native(name, tmp_path):
    path = write_random_model(tmp_path / "model.gguf", SHAPES[name], SHAPES[name].file_type)
    checkpoint, device = open_checkpoint(path), CpuDevice(DeviceOptions(threads=1))
    graph = build_decoder(DecoderConfig.read(checkpoint), checkpoint)
    refused = [node for node in graph.nodes if not device.supports(node)]
    device.close_device()
    path.unlink()
    assert not refused
