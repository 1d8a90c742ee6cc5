import sys

import gguf
import numpy as np
import pytest

from runtime_core.backend import map_memory
from runtime_core.graph import WEIGHT_TYPES, Converted, Weight
from runtime_core.testing.tiny import random_weight


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_any_bytes_unpack_as_in_the_gguf_package(name):
    kind, rows, columns = WEIGHT_TYPES[name], 40, 512
    stored = np.random.default_rng(0).integers(0, 256, (rows, kind.row_bytes(columns)), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[name])
    weight = Weight(name="w", type=kind, shape=(rows, columns), storage=b"pad." + stored.tobytes(), offset=4)

    assert np.isfinite(expected).mean() > 0.8  # random scales are sometimes NaN
    np.testing.assert_array_equal(weight.to_float(), expected)
    np.testing.assert_array_equal(weight.to_float(np.array([7, 0, 7])), expected[[7, 0, 7]])
    np.testing.assert_array_equal(np.vstack([weight.to_float(part) for part in weight.chunks(1500)]), expected)


@pytest.mark.parametrize("name", [name for name, kind in WEIGHT_TYPES.items() if kind.bits])
def test_a_type_describes_its_groups(name):
    kind = WEIGHT_TYPES[name]
    groups = kind.unpack(np.random.default_rng(0).integers(0, 256, (8, kind.row_bytes(512)), np.uint8))
    assert groups.codes.shape == (8, 512 // kind.group_size, kind.group_size)
    assert groups.codes.max().item().bit_length() == kind.bits
    assert groups.codes.min() == 0 or kind.is_codebook
    assert (groups.offsets is not None) == kind.has_offsets


def test_every_type_that_the_gguf_package_dequantises_is_read():
    def dequantises(kind):
        try:
            return gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind) is not None
        except NotImplementedError:
            return False

    assert {kind.name for kind in gguf.GGMLQuantizationType if dequantises(kind)} == set(WEIGHT_TYPES)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantising_at_load_gives_the_gguf_packages_weights(name):
    source, kind = random_weight("w", 300, 1024, type_name="F32"), gguf.GGMLQuantizationType[name]
    expected = gguf.dequantize(gguf.quantize(source.to_float(), kind), kind)
    converted = Converted.of(source, WEIGHT_TYPES[name])
    assert np.mean(converted.to_float() != expected) < 1e-4  # those within a rounding error of a tie
    np.testing.assert_array_equal(gguf.dequantize(converted.stored(), kind), converted.to_float())
    np.testing.assert_array_equal(converted.stored(np.array([7, 0])), converted.stored()[[7, 0]])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantising_keeps_zeros_and_hides_no_nan(name):
    values = np.zeros((3, 32), np.float32)
    values[1, 5], values[2, 9] = np.nan, -np.inf
    source = Weight(name="w", type=WEIGHT_TYPES["F32"], shape=values.shape, storage=values.tobytes())
    found = Converted.of(source, WEIGHT_TYPES[name]).to_float()
    assert (found[0].any(), np.isfinite(found).all(axis=1).tolist()) == (False, [True, False, False])


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a dropped page read as zeros")
def test_releasing_a_weight_also_drops_the_huge_page_that_it_begins_in():
    """Otherwise each of thousands of experts leaves its neighbour's pages mapped, a third of the file in all."""
    storage = map_memory(5 * 2**20)
    megabytes = np.frombuffer(storage, np.uint8)[:: 2**20]
    megabytes[:] = 1
    Weight(name="w", type=WEIGHT_TYPES["F32"], shape=(8,), storage=storage, offset=3 * 2**20 + 64).release_pages()
    assert megabytes.tolist() == [1, 1, 0, 0, 1]
