"""The KV types q16 and q8_0: how much they round, and that no sum overflows."""

import numpy as np
import pytest

from plugins.cpu.tests.test_arithmetic import loaded, options, table  # noqa: F401
from runtime_core.graph import ops

RANDOM = np.random.default_rng(0).standard_normal((3, 600, 128))


def attend(queries, keys, values, options, **settings):  # noqa: F811
    """One head's causal attention, over these rows in turn."""
    size = queries.shape[1]
    q, k, v = (
        ops.Embed(name=name, table=table(x).table) for name, x in zip("qkv", (queries, keys, values), strict=True)
    )
    cache = ops.KVWrite(name="kv", keys=k, values=v, head_size=size)
    with loaded(ops.Attention(name="y", queries=q, cache=cache, scale=size**-0.5, **settings), options) as (run, _):
        return run(range(len(queries)))


def error(queries, keys, values, options):  # noqa: F811
    """The root mean square of the difference from float64, over that of the result."""
    scores = queries @ keys.T / queries.shape[1] ** 0.5 + np.triu(np.full((len(keys),) * 2, -np.inf), 1)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    expected = weights @ values / weights.sum(axis=1, keepdims=True)
    return np.linalg.norm(attend(queries, keys, values, options) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("sharpness", [0.1, 1, 5])
@pytest.mark.parametrize("size", [40, 64, 128])
def test_q16_rounds_like_float16_and_q8_0_by_about_a_hundredth(size, sharpness, options):  # noqa: F811
    queries, keys, values = RANDOM[..., :size]
    found = {
        name: error(sharpness * queries, keys, values, options | {"kv_type": name}) for name in ("q16", "q8_0", "f16")
    }
    assert found["q16"] < 1.3 * found["f16"] < 1e-3
    assert 0.003 < found["q8_0"] < 0.02


def test_a_few_large_dimensions_do_not_swamp_the_rest_in_q8_0(options):  # noqa: F811
    """Keys have such dimensions in most models. With a plain scale for the head, the error would be 0.09."""
    queries, keys, values = RANDOM.copy()
    keys[:, 7] += 40
    assert error(queries, keys, values, options | {"kv_type": "q8_0"}) < 0.03


@pytest.mark.parametrize("kv_type", ["q16", "q8_0"])
@pytest.mark.parametrize("size", [16, 512])
def test_parallel_heads_and_equal_weights_overflow_no_sum(size, kv_type, options):  # noqa: F811
    ones = np.ones((600, size))
    keys = ones * np.where(np.arange(600) < 300, 1, -1)[:, None]
    assert error(ones, keys, -1e6 * keys, options | {"kv_type": kv_type}) < 1e-3


@pytest.mark.parametrize("kv_type", ["q16", "q8_0"])
@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_just_the_rows_that_read_it(value, spoilt, kv_type, options):  # noqa: F811
    operands = RANDOM[:, :40, :32].copy()
    operands[spoilt, 11, 3] = value
    found = attend(*operands, options | {"kv_type": kv_type}, window=4)
    assert np.flatnonzero(~np.isfinite(found).all(axis=1)).tolist() == ([11, 12, 13, 14] if spoilt else [11])
