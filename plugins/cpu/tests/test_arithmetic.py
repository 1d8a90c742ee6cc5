"""What is exact: packing, rounding, and a sequence's independence of all else."""

import contextlib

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


@pytest.fixture(params=instruction_sets())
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


WIDENED_BITS = {"IQ1_S": 5, "TQ1_0": 4.5, "TQ2_0": 4.5, "IQ3_S": 5.5, "MXFP4": 5.5, "IQ2_XXS": 8.5, "IQ3_XXS": 8.5}
WIDENED_BITS |= dict.fromkeys(["IQ1_M", "IQ2_XS", "IQ2_S", "NVFP4"], 9)


@pytest.mark.parametrize("type_name", WIDENED_BITS)
def test_a_type_without_a_kernel_keeps_its_codes(type_name, options):
    weight = random_weight("x", 48, 512, type_name=type_name)
    with loaded(ops.Embed(name="x", table=weight), options) as (run, program):
        expected = gguf.dequantize(weight.stored(), gguf.GGMLQuantizationType[type_name])
        np.testing.assert_allclose(run(range(48)), expected, rtol=0.01 if weight.type.has_offsets else 2**-11)
        assert 8 * (program.nbytes - 4 * 1024 * 512) / (48 * 512) == WIDENED_BITS[type_name]


@pytest.mark.parametrize("type_name", [name for name in WEIGHT_TYPES if name not in WIDENED_BITS])
def test_packing_loses_nothing_and_adds_nothing(type_name, options, monkeypatch):
    monkeypatch.setattr("runtime_core_cpu.storage._BYTES_AT_ONCE", 1000)
    weight = random_weight("x", 48, 512, type_name=type_name)
    with loaded(ops.Embed(name="x", table=weight), options) as (run, program):
        expected = gguf.dequantize(weight.stored(), gguf.GGMLQuantizationType[type_name])
        np.testing.assert_array_equal(run(range(48)), expected)
        assert program.nbytes == weight.nbytes + 4 * 1024 * 512  # the output's scratch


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
    with loaded(ops.Attention(name="y", queries=zero, cache=cache, scale=1, window=1), options) as (run, _):
        found = np.vstack([run([row]) for row in range(x.table.rows)])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, x.table.to_float().astype(np.float16))


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q5_K", "Q6_K", "IQ4_NL"])
def test_the_largest_codes_overflow_no_sum(type_name, options):
    kind = WEIGHT_TYPES[type_name]
    blocks = np.full((16, 256 // kind.block_size, kind.block_bytes), 0x7F if type_name == "Q8_0" else 0xFF, np.uint8)
    at = 208 if type_name == "Q6_K" else 0
    blocks[..., at : at + 2 + 2 * kind.has_offsets].view(np.float16)[:] = 0.01
    weight = Weight(name="w", type=kind, shape=(16, 256), storage=blocks.tobytes())
    x = table(np.repeat([[1.0], [-1.0]], 256, axis=1))
    with loaded(ops.Linear(name="y", x=x, weight=weight), options) as (run, _):
        np.testing.assert_allclose(run([0, 1]), x.table.to_float() @ weight.to_float().T, rtol=0.01)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K", "Q6_K"])
def test_rounding_to_eight_bits_hides_no_nan(type_name, options):
    values = np.ones((4, 256))
    values[0, 3], values[1, 250], values[3] = np.nan, np.inf, 0
    with loaded(linear("y", table(values), 16, type_name), options) as (run, _):
        assert np.isfinite(run(range(4))).sum(axis=1).tolist() == [0, 0, 16, 16]


@pytest.mark.parametrize("window", [None, 300])
def test_attention_does_not_depend_on_chunks_neighbours_or_threads(window, options):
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
