import gguf
import numpy as np
import pytest

from runtime_core.graph import WEIGHT_TYPES, Weight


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
    assert (groups.codes.min(), groups.codes.max()) == (0, 2**kind.bits - 1)
    assert (groups.offsets is not None) == kind.has_offsets
