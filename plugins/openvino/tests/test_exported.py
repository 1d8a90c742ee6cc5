"""IR folders, against OpenVINO's own run of the stateful model. `benchmarks.exported` takes a real export."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from runtime_core import LLM, DeviceError, ModelError, OptionError, UnsupportedError, inspect
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.graph import LOGITS, Graph, Step
from runtime_core.scheduler import Scheduler, choose_device
from runtime_core_openvino.exported.reader import read_export
from runtime_core_openvino.precision import overflows_float16
from runtime_core_openvino.vendor import op, ov, parameter
from tests.support.tiny import VOCAB_SIZE, random_tokens

EXACT = {"backend_options": {"kv_type": "f32"}, "device": "openvino"}
HEADS, SIZE = 2, 32


def stateful_model():
    """One layer of attention, with the inputs and the state that optimum-intel gives a decoder."""
    random, width = np.random.default_rng(0), HEADS * SIZE
    tokens, mask, positions = (
        parameter(n, [-1, -1], np.int64) for n in ("input_ids", "attention_mask", "position_ids")
    )
    beams = parameter("beam_idx", [-1], np.int32)

    def weights(*shape, spread=1):
        return op.constant(random.normal(0, spread, shape).astype(np.float32))

    def heads():
        projected = op.matmul(hidden, weights(width, width, spread=0.1), False, True)
        return op.transpose(op.reshape(projected, [0, 0, HEADS, SIZE], True), [0, 2, 1, 3])

    embedded = op.gather(weights(VOCAB_SIZE, width), tokens, 0)
    embedded.set_friendly_name("__module.model.embed_tokens/aten::embedding/Gather")
    residual = op.add(embedded, op.gather(weights(1024, width), positions, 0))
    hidden = op.mvn(residual, [2], True, 1e-5, "inside_sqrt")
    hidden.set_friendly_name("__module.model.layers.0.input_layernorm/aten::layer_norm/MVN")
    caches, sinks = [], []
    for name in ("keys", "values"):
        info = ov.op.util.VariableInfo()
        info.variable_id, info.data_shape, info.data_type = name, ov.PartialShape([-1, HEADS, -1, SIZE]), ov.Type.f32
        variable = ov.op.util.Variable(info)
        past = op.read_value(op.constant(np.zeros((1, HEADS, 0, SIZE), np.float32)), variable)
        caches.append(op.concat([op.gather(past, beams, 0), heads()], 2))
        sinks.append(op.assign(caches[-1], variable))
    hiding = op.multiply(op.convert(op.unsqueeze(mask, [1, 2]), np.float32), np.float32(0))  # one token runs at a time
    attended = op.transpose(op.scaled_dot_product_attention(heads(), *caches, hiding), [0, 2, 1, 3])
    hidden = op.add(residual, op.reshape(attended, [0, 0, width], True))
    logits = op.tanh(
        op.matmul(
            hidden, weights(VOCAB_SIZE, width, spread=0.03), False, True, name="__module.lm_head/aten::linear/MatMul"
        )
    )
    return ov.Model([op.result(logits)], sinks, [tokens, mask, positions, beams])


def stateful_logits(folder, tokens):
    config = {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"}
    request = ov.Core().compile_model(folder / "openvino_model.xml", "CPU", config).create_infer_request()
    steps = ([[[token]], np.ones((1, at + 1), np.int64), [[at]], np.int32([0])] for at, token in enumerate(tokens))
    return np.stack([request.infer(list(map(np.array, inputs)))[0][0, 0] for inputs in steps])


@pytest.fixture
def export(tiny_copy):
    (tiny_copy / "model.safetensors").unlink()
    ov.save_model(stateful_model(), tiny_copy / "openvino_model.xml", compress_to_fp16=False)
    return tiny_copy


def test_logits_in_chunks_and_from_the_disk_cache(export, empty_cache):
    tokens = random_tokens(100)
    for step_tokens in (512, 7):
        with LLM(export, max_step_tokens=step_tokens, **EXACT) as llm:
            np.testing.assert_allclose(llm.logits(tokens), stateful_logits(export, tokens), atol=1e-4)
    assert len(empty_cache.entries()) == 1


def test_batches_and_prefixes(export):
    prompts = [random_tokens(70), random_tokens(3), random_tokens(70) + random_tokens(5)]
    with LLM(export, **EXACT) as llm:
        llm.generate(prompts[0], max_tokens=1)
        results = llm.generate_batch(prompts, max_tokens=10, ignore_eos=True)
        assert (llm.stats()["steps"]["count"], results[2].timings["cache_n"]) == (11, 64)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == stateful_logits(export, prompt + result.token_ids)[-11:-1].argmax(axis=1).tolist()


def test_it_lends_a_draft_its_states_its_embedding_and_its_head(export):
    info, model = read_export(export), ov.Core().read_model(export / "openvino_model.xml")
    constants = {tuple(node.shape): node.data for node in model.get_ops() if node.get_type_name() == "Constant"}
    table, head = (info.read_tensors()[f"{name}.weight"].to_float() for name in ("model.embed_tokens", "lm_head"))
    assert (table.std().round(1), head.shape, head.std().round(2)) == (1, table.shape, np.float32(0.03))

    graph, placement = Graph({"state": info.states[0], LOGITS: info.logits}), choose_device("openvino:CPU")
    scheduler = Scheduler(graph, [(1, [placement])], DeviceOptions(threads=1), Limits(tokens=8, sequences=1))
    with contextlib.closing(scheduler):
        scheduler.reset(context=32, max_blocks=2)
        scheduler.grow(2)
        tokens, blocks = np.int32([9, 4, 7]), np.int32([[1]])
        outputs = scheduler.run(
            replace(Step.padding(graph, 3), tokens=tokens, block_tables=blocks, outputs=("state", LOGITS))
        )
        np.testing.assert_allclose(outputs["state"], table[tokens] + constants[1024, HEADS * SIZE][:3], atol=1e-6)
        np.testing.assert_allclose(outputs[LOGITS], stateful_logits(export, [9]), atol=1e-2)


def test_it_is_an_ordinary_draft_and_target(export, tiny_gguf):
    for target in (tiny_gguf, export):
        with LLM(target, draft=export, **EXACT) as llm:
            plain, drafted = (
                llm.generate(
                    random_tokens(30), max_tokens=12, temperature=0, ignore_eos=True, num_assistant_tokens=count
                )
                for count in (0, 3)
            )
        assert drafted.token_ids == plain.token_ids
        assert drafted.timings["draft_n"] > 5
    assert drafted.timings["draft_n_accepted"] == drafted.timings["draft_n"]


def test_as_a_draft_it_finds_its_own_backend(export, tiny_gguf):
    with LLM(tiny_gguf, draft=export, device="numpy") as llm:
        assert llm.generate([5, 6], max_tokens=6, ignore_eos=True, num_assistant_tokens=2).timings["draft_n"] > 0


def test_auto_takes_openvino_without_a_warning_and_no_other_device_runs_it(export, caplog):
    with LLM(export / "openvino_model.xml") as llm:
        assert (llm.device, caplog.text) == ("openvino:CPU", "")
    with pytest.raises(DeviceError, match="such as openvino"):
        LLM(export, device="numpy")
    with pytest.raises(OptionError, match="runs as it was exported"):
        LLM(export, quantize="q8_0")


@pytest.mark.parametrize(
    ("activation", "norm", "overflows"),
    [("Gelu", "post_feedforward", True), ("Tanh", "post_feedforward", False), ("Gelu", "input", False)],
)
def test_an_export_of_gemma_3_is_known_to_overflow_float16(export, activation, norm, overflows):
    path = export / "openvino_model.xml"
    path.write_text(path.read_text().replace('type="Tanh"', f'type="{activation}"').replace(".input_", f".{norm}_"))
    assert overflows_float16(Graph({LOGITS: read_export(export).logits})) == overflows


def test_inspect(export):
    report = inspect(export)
    assert (report["format"], report["supported"], report["kv_bytes_per_token"]) == ("openvino", True, 4 * HEADS * SIZE)


@pytest.mark.parametrize(("name", "kept"), [("bin", 0), ("bin", 130), ("bin", -1), ("xml", 0), ("xml", 2000)])
def test_a_file_that_is_cut_off_is_named(name, kept, export):
    (path := export / f"openvino_model.{name}").write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{path.name} is (damaged|missing or empty)"):
        LLM(export)


def test_an_export_without_state_is_refused(export):
    tokens = parameter("input_ids", [-1, -1], np.int64)
    ov.save_model(ov.Model([op.add(tokens, np.int64(1))], [tokens]), export / "openvino_model.xml")
    with pytest.raises(UnsupportedError, match="not a stateful model"):
        LLM(export)
