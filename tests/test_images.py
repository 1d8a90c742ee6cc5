"""Requests with images: caches, batches, refusals, and how the tower is found."""

import gc
import json
import logging
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime_core import LLM, ClosedError, ModelError, PromptError, PromptTooLong
from runtime_core.cli import main
from runtime_core.graph import ops
from runtime_core.vision.recent import Recent
from tests.support.capturing import Capturing
from tests.support.servers import in_a_thread
from tests.support.sweeps import sweep
from tests.support.tiny import edit_json
from tests.support.vision import TEMPLATE, asking, data_url, picture, save_seeing, saved, write_mmproj, write_text_part

FAMILIES = ["SmolVLM", "Gemma 3", "Qwen3.5"]
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
ONE, OTHER = picture(70, 50), picture(70, 50, 1)
QUESTION = "What is in this picture? Answer with as many words as you need, or with a few more than that."


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda name: save_seeing(tmp_path_factory.mktemp("seeing"), name))


@pytest.fixture(scope="module")
def smol(seeing):
    with LLM(seeing("SmolVLM"), device="numpy", threads=1) as llm:
        yield llm


def scores(llm, *parts, **options):
    result = llm.chat([asking(*parts)], logprobs=0, **GREEDY | options)
    return pytest.approx([entry.logprob for entry in result.logprobs], abs=1e-4)


def alone(llm, *parts):
    return scores(llm, *parts, cache_prompt=False).expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_repeated_image_is_neither_encoded_nor_prefilled_again(name, seeing):
    with LLM(seeing(name), device="numpy") as llm:
        llm.chat([asking(saved(ONE), QUESTION)], **GREEDY)
        encoded = llm.stats()["images"]["encoded"]
        again = llm.chat([asking(saved(ONE, "BMP"), QUESTION, "Please.")], **GREEDY)
        assert again.timings["prompt_n"] < len(llm.tokenize(QUESTION))
        elsewhere = llm.chat([asking("Look:", ONE)], **GREEDY)
        assert (elsewhere.timings["cache_n"], llm.stats()["images"]["encoded"]) == (0, encoded)


@pytest.mark.parametrize("name", FAMILIES)
def test_two_images_never_share_kv(name, seeing):
    with LLM(seeing(name), device="numpy") as llm:
        first, second = scores(llm, QUESTION, ONE, QUESTION), scores(llm, QUESTION, OTHER, QUESTION)
        assert second == alone(llm, QUESTION, OTHER, QUESTION) != first


def test_no_prefix_ends_inside_an_image_whose_rows_see_one_another(seeing):
    """The two prompts part within the block in which the image ends, so the blocks before that one are cached."""
    with LLM(seeing("Gemma 3"), device="numpy") as llm:
        llm.chat([asking("1234", ONE, "Why?")], **GREEDY)
        assert llm.stats()["kv"]["cached_blocks"] >= 2
        assert llm.chat([asking("1234", ONE, "How?")], **GREEDY).timings["cache_n"] == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_batches_drafts_and_preemption_change_no_answer(name, seeing):
    chats = [[asking(picture(30 + 9 * n, 50, n), QUESTION[: 9 * n], OTHER)] for n in range(4)]
    chats.insert(1, [{"role": "user", "content": QUESTION}])
    with LLM(seeing(name), device="numpy") as llm:
        expected = [llm.chat(chat, **GREEDY).token_ids for chat in chats]
    with LLM(seeing(name), device="numpy", draft=seeing(name), max_step_tokens=40, ctx_size=400) as llm:
        requests = [llm.submit(chat, num_assistant_tokens=3, **GREEDY) for chat in chats]
        llm.reset()
        assert [request.result().token_ids for request in requests] == expected
        # In the batch, the answers may end before the draft has caught up with their prompts.
        longer = llm.chat(chats[0], num_assistant_tokens=3, **GREEDY | {"max_tokens": 20})
        assert longer.token_ids[:8] == expected[0]
        assert llm.stats()["draft"]["drafted"]


def test_schemas_and_tools_work_with_images_even_in_a_result(smol):
    schema = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
    schema["additionalProperties"] = False
    answer = smol.chat([asking(ONE, "Cat?")], response_format={"type": "json_schema", "schema": schema})
    assert json.loads(answer.text).keys() == {"cat"}
    options = {"tools": [{"type": "function", "function": {"name": "look", "parameters": schema}}]}
    called = smol.chat([asking(ONE, "Cat?")], tool_choice="required", parallel_tool_calls=False, **options).reply
    result = asking(OTHER) | {"role": "tool", "tool_call_id": called.tool_calls[0].id}
    prompt = smol.apply_chat_template([asking(ONE, "Cat?"), called, result], **options)
    assert prompt.count("<global-img>") == 2
    assert prompt.rindex("<global-img>") > prompt.index("<tool_response>")


@pytest.mark.parametrize("count", sweep([80, 500], usually=[80]))
def test_many_sizes_keep_the_towers_graph_cache_in_bounds_and_evict_no_decode_graph(count, seeing, install_plugin):
    install_plugin("capturing", **Capturing.plugin())
    sizes = np.random.default_rng(0).integers(1, 90, (count, 2)).tolist()
    options = {"device": "capturing", "backend_options": {"graph_cache_entries": 4}}
    with LLM(seeing("Qwen3.5"), **options) as llm:
        for seed, size in enumerate(sizes):
            llm.chat([asking(picture(*size, seed))], max_tokens=1)
        stats = llm.stats()
    (tower,) = (device["graph_cache"] for device in stats["images"]["devices"].values())
    assert stats["images"]["encoded"] == count
    assert tower["entries"] <= 4 < tower["evictions"]
    assert stats["graph_cache"]["hits"] + stats["graph_cache"]["misses"] == stats["steps"]["count"]


def test_recent_values_are_bounded_in_bytes():
    recent, made = Recent(4, len), []
    for key in (b"aa", b"bb", b"aa", b"cc", b"aa", b"bb", b"too long", b"too long"):
        recent.get(key, lambda key=key: made.append(key) or key)
    assert made == [b"aa", b"bb", b"cc", b"bb", b"too long"]


def test_every_way_to_give_a_picture_is_alike(smol, tmp_path):
    ONE.save(path := tmp_path / "one.png")
    url = data_url(ONE)
    parts = [{"type": "image", "image": source} for source in (ONE, path, str(path), saved(ONE), url)]
    parts += [{"type": "image", "path": path}, {"type": "image", "url": url}]  # as transformers takes them
    parts += [{"type": "image_url", "image_url": source} for source in (url, {"url": url.rstrip("=")})]
    assert len({smol.chat([{"role": "user", "content": [part]}], **GREEDY).text for part in parts}) == 1


def test_a_users_text_is_never_taken_for_an_image(smol):
    assert smol.apply_chat_template([asking("<image>", ONE, "<image>")]).count("<image>") == 2 + 5 * 16


def test_a_template_that_takes_only_lists_gets_them(seeing):
    template = TEMPLATE.replace("message.content is string", "message.content[0].type == 'audio'").replace(
        "IMAGE", "<image>"
    )
    with LLM(seeing("SmolVLM"), device="numpy", chat_template=template) as llm:
        assert "Hello" in llm.apply_chat_template([{"role": "user", "content": "Hello"}])
        assert "Again" in llm.apply_chat_template([asking("Hi"), {"role": "assistant", "content": ""}, asking("Again")])


@pytest.mark.parametrize(
    ("part", "error", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}, PromptError, "ever fetched"),
        ({"type": "image_url", "image_url": {"url": __file__}}, PromptError, "ever fetched"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,A"}}, PromptError, "not valid base64"),
        ({"type": "image", "image": "missing.png"}, PromptError, "cannot be read"),
        ({"type": "image", "image": 5}, PromptError, "image 1 is"),
        ({"type": "image", "image": ONE}, PromptTooLong, "the images take at least 1040 tokens"),
    ],
)
def test_a_bad_image_is_refused(part, error, cause, smol):
    with pytest.raises(error, match=cause):
        smol.chat([{"role": "user", "content": [part] * 100}])


def test_too_many_bytes_are_refused(smol, monkeypatch):
    monkeypatch.setattr("runtime_core.text.images.MOST_IMAGE_BYTES", 100)
    with pytest.raises(PromptError, match="over 100 bytes"):
        smol.chat([asking(saved(ONE))])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("mmproj", [None, False])
def test_a_closed_model_keeps_no_file_mapped(mmproj, seeing, tmp_path):
    folder = shutil.copytree(seeing("Gemma 3"), tmp_path / "model")
    with LLM(folder, device="numpy", mmproj=mmproj) as llm:
        llm.chat([asking(ONE if llm.sees_images else "Hello")], max_tokens=1)
        assert str(folder) in Path("/proc/self/maps").read_text()
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()
    with pytest.raises(ClosedError if mmproj is None else PromptError):
        llm.chat([asking(ONE)])


def test_a_copy_without_its_tower_does_not_claim_to_see(seeing, tmp_path):
    file = shutil.copytree(seeing("Qwen3.5"), tmp_path / "model") / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "visual" not in name}, file)
    with LLM(file.parent, device="numpy") as llm:
        assert not llm.sees_images


@pytest.mark.parametrize("setting", ["num_heads", "mrope_section"])
def test_a_wrong_setting_for_images_is_named_and_harms_no_text(setting, seeing, tmp_path):
    file = shutil.copytree(seeing("Qwen3.5"), tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    if setting == "num_heads":
        config["vision_config"][setting] = 0
    else:
        config["text_config"]["rope_parameters"][setting] = [1.0, 1.0, 2.0]
    file.write_text(json.dumps(config))
    with LLM(file.parent, device="numpy") as llm:
        with pytest.raises((ModelError, PromptError), match=setting):
            llm.chat([asking(ONE)])
        llm.chat([asking("Hello")], max_tokens=1)


def test_a_model_that_cannot_see_refuses_an_image(tiny, tiny_gguf, seeing, probe):
    probe.refuses = lambda node: isinstance(node, ops.SpanAttention)
    for model, options, cause in [
        (tiny, {}, "no vision tower"),
        (tiny_gguf, {}, "name its mmproj"),
        (seeing("SmolVLM"), {"mmproj": False}, "turned off"),
        (seeing("Gemma 3"), {}, "for text alone"),
    ]:
        with LLM(model, device="probe", **options) as llm:
            assert not llm.sees_images
            with pytest.raises(PromptError, match=cause):
                llm.chat([asking(ONE)])
            llm.chat([asking("Hello")], max_tokens=1)
            assert probe.steps[-1].inputs == {}
    with pytest.raises(ModelError, match="no vision tower"):
        LLM(tiny, mmproj=True)


@pytest.mark.parametrize(("fault", "cause"), [("missing", "lacks the tensor"), ("NaN", "NaN"), ("settings", "no size")])
def test_a_damaged_tower_harms_no_text(fault, cause, seeing, smol, tmp_path):
    folder = shutil.copytree(seeing("SmolVLM"), tmp_path / "model")
    tensors, name = load_file(folder / "model.safetensors"), "model.connector.modality_projection.proj.weight"
    tensors[name][1:] *= np.nan if fault == "NaN" else 1
    save_file({key: x for key, x in tensors.items() if (key, fault) != (name, "missing")}, folder / "model.safetensors")
    if fault == "settings":
        (folder / "preprocessor_config.json").unlink()
    with LLM(folder, device="numpy") as llm:
        text = llm.submit([asking(QUESTION)], **GREEDY)
        with pytest.raises(ModelError, match=cause):
            llm.chat([asking(ONE)])
        assert text.result().text == smol.chat([asking(QUESTION)], **GREEDY).text


def test_an_image_that_needs_a_longer_step_or_window_says_so(seeing, tmp_path):
    with (
        LLM(seeing("Gemma 3"), device="numpy", max_step_tokens=35) as llm,
        pytest.raises(PromptError, match="max_step"),
    ):
        llm.chat([asking(ONE)])
    folder = shutil.copytree(seeing("Gemma 3"), tmp_path / "model")
    edit_json(folder / "config.json", mm_tokens_per_image=144)
    with pytest.raises(ModelError, match="images of 144 tokens"):
        LLM(folder, mmproj=True)


@pytest.fixture(scope="module")
def smol_gguf(seeing, tmp_path_factory):
    return write_text_part(seeing("SmolVLM"), tmp_path_factory.mktemp("text") / "text.gguf")


@pytest.mark.parametrize(
    ("model", "mmproj", "neighbour", "found"),
    [
        ("Smol-256M-Q8_0.gguf", "mmproj-Smol-256M-f16.gguf", "Other-Q8_0.gguf", True),
        ("smol.Q4_K_M.gguf", "smol.mmproj-Q8_0.gguf", None, True),
        ("Smol-UD-Q4_K_XL.gguf", "mmproj-model-BF16.gguf", "Smol-Q8_0.gguf", True),
        ("Q8_0/Smol-Q8_0.gguf", "mmproj-F16.gguf", None, True),
        ("model/Smol-Q8_0.gguf", "model/mmproj-F16.gguf", None, True),
        ("smol_256m_q4_0.gguf", "mmproj_smol_256m_fp16.gguf", None, True),
        ("Smol-Q8_0.gguf", "mmproj-F16.gguf", "Other-Q8_0.gguf", False),
        ("SmolLM-Q8_0.gguf", "mmproj-SmolVLM-F16.gguf", None, False),
    ],
)
def test_an_mmproj_is_found_only_where_its_name_ties_it_to_the_model(
    model, mmproj, neighbour, found, seeing, smol, smol_gguf, tmp_path
):
    (tmp_path / model).parent.mkdir(exist_ok=True)
    for name in filter(None, (model, neighbour)):
        shutil.copy(smol_gguf, tmp_path / name)
    write_mmproj(seeing("SmolVLM"), tmp_path / mmproj, swapped=neighbour is None)
    with LLM(tmp_path / model, device="numpy") as llm:
        assert llm.sees_images == found
    with LLM(tmp_path / model, device="numpy", mmproj=None if found else tmp_path / mmproj) as llm:
        assert scores(llm, ONE, QUESTION) == alone(smol, ONE, QUESTION)


def test_an_mmproj_is_found_from_any_working_directory(seeing, smol_gguf, tmp_path, monkeypatch):
    shutil.copy(smol_gguf, tmp_path / "smol.gguf")
    write_mmproj(seeing("SmolVLM"), tmp_path / "mmproj.gguf")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    with LLM("../smol.gguf", device="numpy") as llm:
        assert llm.sees_images


def test_a_wrong_mmproj_is_refused_at_load(seeing, smol_gguf, tmp_path):
    with pytest.raises(ModelError, match="is no mmproj"):
        LLM(smol_gguf, mmproj=smol_gguf)
    with pytest.raises(ModelError, match="of the kind 'idefics3', and the model is a gemma3"):
        LLM(seeing("Gemma 3"), mmproj=write_mmproj(seeing("SmolVLM"), tmp_path / "mmproj.gguf"))


def test_the_commands_show_pictures(seeing, smol, tmp_path, capsys, monkeypatch):
    ONE.save(one := tmp_path / "one.png")
    OTHER.save(other := tmp_path / "an other.png")
    expected = smol.chat([asking(ONE, OTHER, "Why?")], max_tokens=8).text + "\n"
    common = [str(seeing("SmolVLM")), "--device", "numpy", "-n", "8", "--image", str(one)]
    capsys.readouterr()
    assert main(["run", *common, "--image", str(other), "-p", "Why?"]) == 0
    assert capsys.readouterr().out == expected
    dropped = f"/image '{other}'", "/image " + str(other).replace(" ", r"\ ")
    lines = iter(["/image missing.png", "/image ~nobody-here/a.png", "/image", *dropped, "Why?", "/exit"])
    expected = smol.chat([asking(ONE, OTHER, OTHER, "Why?")], max_tokens=8).text + "\n"
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    assert main(["chat", *common]) == 0
    shown = capsys.readouterr()
    assert (shown.out, "cannot read missing.png" in shown.err) == (expected, True)
    assert main(["run", *common, "--no-mmproj", "-p", "Why?"]) == 1


def bodies(url):
    """The same question for each chat route."""
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    text = {"type": "text", "text": "Why?"}
    contents = {
        "/v1/chat/completions": [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, text],
        "/v1/messages": [{"type": "image", "source": source if "," in url else {"type": "url", "url": url}}, text],
        "/v1/responses": [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}],
    }
    for path, content in contents.items():
        messages = {"input" if "responses" in path else "messages": [{"role": "user", "content": content}]}
        yield path, messages | {"max_output_tokens" if "responses" in path else "max_tokens": 16, "temperature": 0}


def test_every_chat_route_takes_images_and_opens_nothing(smol, tmp_path):
    expected = smol.chat([asking(ONE, "Why?")], max_tokens=16, temperature=0)
    ONE.save(file := tmp_path / "one.png")
    with in_a_thread(smol, max_body_bytes=2000) as server:  # which the picture alone exceeds
        assert server.ask("/props").json()["modalities"]["vision"]
        for path, body in bodies(data_url(ONE)):
            assert json.dumps(expected.text, ensure_ascii=False) in server.ask(path, body).text
            assert server.ask(path, body | {"user": "a" * 2000}).status == 413
        counted = server.ask("/v1/messages/count_tokens", dict(bodies(data_url(ONE)))["/v1/messages"]).json()
        assert counted["input_tokens"] == expected.timings["prompt_n"] + expected.timings["cache_n"]
        for url, status in ((data_url(saved(ONE)[:900]), 400), (str(file), 400), (data_url(bytes(15_000)), 413)):
            assert [server.ask(path, body).status for path, body in bodies(url)] == [status] * 3
        by_path = [{"role": "user", "content": [{"type": "image", "image": str(file)}]}]
        for path, key in (
            ("/v1/chat/completions", "messages"),
            ("/v1/messages", "messages"),
            ("/v1/responses", "input"),
        ):
            assert server.ask(path, {key: by_path}).status == 400


def test_the_server_drops_no_image_and_logs_none(smol, caplog):
    url = data_url(ONE)
    data = url.partition(",")[2]
    with in_a_thread(smol, max_body_bytes=2000, log_prompts=True) as server, caplog.at_level(logging.INFO):
        for path, body in bodies(url):  # spaced as Java and Swift write it
            assert server.ask(path, json.dumps(body, separators=(",", " : ")).encode()).status == 200
        assert (caplog.text.count(data[:20]), caplog.text.count("Why?"), data[:40] in caplog.text) == (3, 3, False)
        as_for_ollama = {"messages": [{"role": "user", "content": "Why?", "images": [data[:100]]}]}
        assert "image_url" in server.ask("/v1/chat/completions", as_for_ollama).json()["error"]["message"]
        assert server.ask("/completion", {"prompt": "[img-1]", "image_data": [{"id": 1, "data": "AA"}]}).status == 400
