"""What is exact: packing, rounding, and a sequence's independence of all else."""

import contextlib
import math

import gguf
import numpy as np
import pytest

from runtime_core import LLM
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.graph import WEIGHT_TYPES, Graph, Step, Weight, ops
from runtime_core.scheduler import Scheduler, choose_device
from runtime_core.testing.tiny import random_tokens, random_weight, write_tiny_model
from runtime_core_cpu.library import instruction_sets
from tests.support.shapes import attention, linear

# Every kernel of avx512_vnni is also one of avx512_bf16, or is the plain product of floats.
DISTINCT_SETS = [
    name for name in instruction_sets() if name != "avx512_vnni" or "avx512_bf16" not in instruction_sets()
]


@pytest.fixture(params=DISTINCT_SETS)
def options(request):
    return {"instructions": request.param}


@contextlib.contextmanager
def loaded(node, options, threads=2):
    """A function from each sequence's new tokens to its rows of the node."""
    given = DeviceOptions(threads=threads, given=options)
    scheduler = Scheduler(Graph({"y": node}), [(1, [choose_device("cpu")])], given, Limits(tokens=1024, sequences=2))
    width, pasts = 1024 // scheduler.block_size, [0, 0]
    scheduler.reset(context=1024, max_blocks=1 + 2 * width)
    scheduler.grow(1 + 2 * width)

    def run(*sequences):
        counts, ints = list(map(len, sequences)), lambda values: np.array(values, np.int32)
        step = Step(
            tokens=ints([token for tokens in sequences for token in tokens]),
            positions=ints([past + at for past, count in zip(pasts, counts, strict=False) for at in range(count)]),
            starts=ints(np.cumsum([0, *counts])),
            past_lengths=ints(pasts[: len(counts)]),
            block_tables=1 + np.arange(len(counts) * width, dtype=np.int32).reshape(-1, width),
            rows=ints([]),
            outputs=("y",),
        )
        pasts[: len(counts)] = step.lengths.tolist()
        return scheduler.run(step)["y"][: counts[0]].copy()

    with contextlib.closing(scheduler):
        yield run, scheduler.runners[0].program


def table(values):
    weight = Weight(name="x", type=WEIGHT_TYPES["F32"], shape=values.shape, storage=values.astype(np.float32).tobytes())
    return ops.Embed(name="x", table=weight)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_packing_loses_nothing_and_adds_nothing(type_name, options, monkeypatch):
    monkeypatch.setattr("runtime_core_cpu.packing.BYTES_AT_ONCE", 1000)
    weight = random_weight("x", 48, 512, type_name=type_name)
    with loaded(ops.Embed(name="x", table=weight), options) as (run, program):
        expected = gguf.dequantize(weight.stored(), gguf.GGMLQuantizationType[type_name])
        np.testing.assert_array_equal(run(range(48)), expected)
        grid = 2 * len(weight.type.grid()) if weight.type.grid else 0
        assert program.nbytes == weight.nbytes + grid + 4 * 1024 * 512  # the last is the output's scratch


@pytest.mark.parametrize("instructions", [name for name, isa in instruction_sets().items() if isa.extensions])
def test_a_bf16_product_rounds_its_input_as_torch_does(instructions):
    torch = pytest.importorskip("torch")
    halves = np.arange(0x3000, 0x4000, dtype=np.uint32) << 16
    x = table((halves[:, None] + np.uint32([0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).reshape(-1, 16))
    ones = (np.eye(16, dtype=np.uint16) * 0x3F80).tobytes()
    identity = Weight(name="w", type=WEIGHT_TYPES["BF16"], shape=(16, 16), storage=ones)
    with loaded(ops.Linear(name="y", x=x, weight=identity), {"instructions": instructions}) as (run, _):
        np.testing.assert_array_equal(run(range(1024)), torch.from_numpy(x.table.to_float()).bfloat16().float())


@pytest.mark.parametrize("type_name", [name for name, kind in WEIGHT_TYPES.items() if kind.bits])
def test_a_product_is_exact_for_an_input_that_needs_no_rounding(type_name, options):
    """Whole numbers up to 127 are their own codes, so only float32's rounding is left, for any count of tokens."""
    values = np.random.default_rng(0).integers(-60, 60, (23, 512))
    values[:, ::32], values[:, 1::32] = 127, 0
    node = linear("y", table(values), 48, type_name)
    expected = values @ gguf.dequantize(node.weight.stored(), gguf.GGMLQuantizationType[type_name]).T
    with loaded(node, options) as (run, _):
        for count in (1, 6, 23):
            np.testing.assert_allclose(run(range(count)), expected[:count], atol=2e-5 * np.abs(expected).max())


def test_kv_is_rounded_as_ieee_float16(options):
    """A token that sees only itself gets its own value back. Here is every half, every tie, and their neighbours."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.concatenate(
        [halves, -ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [np.inf, np.nan, 1e9] * 171]
    )
    x = table(values[: len(values) // 512 * 512].reshape(-1, 512))
    zero = ops.Embed(name="zero", table=table(np.zeros(x.table.shape)).table)
    cache = ops.KVWrite(name="kv", keys=zero, values=x, head_size=512)
    with loaded(
        ops.Attention(name="y", queries=zero, cache=cache, scale=1, window=1), options | {"kv_type": "f16"}
    ) as (run, _):
        found = np.vstack([run([row]) for row in range(x.table.rows)])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, x.table.to_float().astype(np.float16))


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q5_K", "Q6_K", "IQ4_NL", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_the_largest_codes_overflow_no_sum(type_name, options):
    kind = WEIGHT_TYPES[type_name]
    blocks = np.full((16, 256 // kind.block_size, kind.block_bytes), 0x7F if type_name == "Q8_0" else 0xFF, np.uint8)
    at = 208 if type_name == "Q6_K" else 0
    blocks[..., at : at + 2 + 2 * kind.has_offsets].view(np.float16)[:] = 0.01
    weight = Weight(name="w", type=kind, shape=(16, 256), storage=blocks.tobytes())
    x = table(np.repeat([[1.0], [-1.0]], 256, axis=1))
    with loaded(ops.Linear(name="y", x=x, weight=weight), options) as (run, _):
        np.testing.assert_allclose(run([0, 1]), x.table.to_float() @ weight.to_float().T, rtol=0.01)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K", "Q6_K", "BF16"])
def test_rounding_the_input_hides_no_nan(type_name, options):
    values = np.ones((4, 256))
    values[0, 3], values[1, 250], values[3] = np.nan, np.inf, 0
    with loaded(linear("y", table(values), 16, type_name), options) as (run, _):
        assert np.isfinite(run(range(4))).sum(axis=1).tolist() == [0, 0, 16, 16]


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("kv_type", ["q16", "q8_0", "f16"])
def test_attention_does_not_depend_on_chunks_neighbours_or_threads(kv_type, window, options):
    options |= {"kv_type": kv_type}
    tokens, node, results = random_tokens(700), attention(40, 6, 2, window=window), set()
    for chunk, neighbour, threads in ((700, 0, 1), (1, 0, 2), (7, 1, 3), (250, 33, 64)):
        with loaded(node, options, threads) as (run, _):
            others = [[5] * neighbour] if neighbour else []
            results.add(b"".join(run(tokens[at : at + chunk], *others).tobytes() for at in range(0, 700, chunk)))
    assert len(results) == 1


def test_a_models_logits_do_not_depend_on_chunks_or_threads(options, tmp_path):
    model, results = write_tiny_model(tmp_path / "model.gguf", types=list(WEIGHT_TYPES)), set()
    for chunk, threads in ((512, 2), (1, 1), (5, 3), (33, 2)):
        with LLM(model, device="cpu", threads=threads, max_step_tokens=chunk, backend_options=options) as llm:
            results.add(llm.logits(random_tokens(80)).tobytes())
    assert len(results) == 1


def test_functions_at_their_extremes(options):
    """A NaN must stay one, and the exact GELU must keep its tails."""
    x = table(np.array([[np.nan, -1e30, 1e30, *np.linspace(-7, 7, 197)]]))
    values = x.table.to_float()[0]
    expected = {
        ops.ReLU(name="y", x=x): np.maximum(values, 0),
        ops.Clamp(name="y", x=x, low=-1, high=2.5): values.clip(-1, 2.5),
        ops.ErfGELU(name="y", x=x): [value * math.erfc(-value / 2**0.5) / 2 for value in values.tolist()],
    }
    for node, wanted in expected.items():
        with loaded(node, options) as (run, _):
            np.testing.assert_allclose(run([0])[0], wanted, rtol=1e-6, atol=1e-6)


def test_a_sink_far_from_the_scores_takes_all_or_nothing():
    plain = attention(16, 2, 1)
    sinks = table(np.array([[1e4, -1e4]])).table
    node = ops.SinkAttention(name="y", queries=plain.queries, cache=plain.cache, scale=plain.scale, sinks=sinks)
    with loaded(node, {}) as (run, _), loaded(plain, {}) as (run_plain, _):
        np.testing.assert_array_equal(run(range(9)), run_plain(range(9)) * (np.arange(32) >= 16))
