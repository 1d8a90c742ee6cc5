import os
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from runtime_core import LLM, ModelError, Tokenizer, UnsupportedError, inspect
from runtime_core.text import TextStream
from tests.support.convert import write_gguf
from tests.support.tiny import BOS, edit_json

VOCABULARIES = Path(os.environ.get("RUNTIME_CORE_TEST_VOCABULARIES", Path(__file__).parents[2] / "shared/data/vocab"))
# Two are always asked for, and the others are taken where they are there.
_FURTHER = ["llama-bpe", "qwen2", "phi-3", "deepseek-llm", "deepseek-coder", "falcon", "starcoder", "refact", "mpt"]
_FURTHER += ["qwen35", "gemma-4"]
CASES = ["gpt-2", "llama-spm", *(name for name in _FURTHER if (VOCABULARIES / f"ggml-vocab-{name}.gguf").exists())]
PIECES = st.sampled_from(
    [" ", "  ", "\n", "\r\n", "'s", "the", " river", "12", "<|stop|>", "<|turn", "é", "日本", "🦙"]
)
TEXTS = st.lists(PIECES | st.text(max_size=4), max_size=12).map("".join)


def streamed(tokenizer, ids, stop=()):
    stream, pieces = TextStream(tokenizer.token_bytes, stop), []
    for token in ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return "".join(pieces) + stream.flush()


@pytest.fixture(scope="module", params=["tiny", "tiny_gguf"])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def source(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@given(text=TEXTS)
def test_ids_are_the_source_tokenizers(tokenizer, source, text):
    assert tokenizer.encode(text) == source.encode(text, add_special_tokens=False)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(ids=st.lists(st.integers(0, 383), max_size=30))
def test_streamed_text_is_the_whole_text_even_with_broken_characters(tokenizer, source, ids):
    assert streamed(tokenizer, ids) == source.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@given(
    pieces=st.lists(st.text("abé", max_size=3), max_size=10),
    stop=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_a_stop_string_neither_leaks_nor_swallows_text(pieces, stop):
    class Pieces:
        token_bytes = staticmethod(lambda token: pieces[token].encode())

    expected = "".join(pieces)
    for count in range(len(pieces), 0, -1):  # the first token after which a stop string is there decides
        text = "".join(pieces[:count])
        expected = min((text[: text.index(string)] for string in stop if string in text), key=len, default=expected)
    assert streamed(Pieces, range(len(pieces)), stop) == expected


@pytest.mark.parametrize("name", CASES)
def test_llama_cpps_own_cases(name):
    path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("set RUNTIME_CORE_TEST_VOCABULARIES to a folder with llama.cpp's models/ggml-vocab-* files")
    tokenizer = Tokenizer(path)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected
    for text, ids in zip(texts, expected, strict=True):
        assert tokenizer.decode(ids) == text
        assert streamed(tokenizer, ids) == (" " if tokenizer.adds_space and text else "") + text
    with pytest.raises(ModelError, match=r"holds no weights|not supported"):
        LLM(path, device="numpy")


@pytest.mark.parametrize("container", ["folder", "gguf"])
def test_bos_is_added_once_to_text_and_never_to_chat_or_ids(container, tiny_copy, probe):
    pipeline = tokenizers.Tokenizer.from_file(str(tiny_copy / "tokenizer.json"))
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", BOS)]
    )
    pipeline.enable_truncation(3)  # as a training run may leave it
    pipeline.save(str(tiny_copy / "tokenizer.json"))
    gguf_file = write_gguf(tiny_copy, tiny_copy / "model.gguf", edit=lambda writer: writer.add_add_bos_token(True))
    with LLM(tiny_copy if container == "folder" else gguf_file, device="probe") as llm:
        for prompt in ("a b c d", "<|start|>a b c d", [{"role": "user", "content": "a"}], llm.tokenize("a b c d")):
            llm.generate(prompt, max_tokens=1)
    text, text_with_bos, chat, ids = (step.tokens.tolist() for step in probe.steps)
    assert text == text_with_bos == [BOS, *ids]
    assert (chat[0], chat.count(BOS), BOS in ids, len(ids)) == (BOS, 1, False, 4)


@pytest.mark.parametrize(("key", "value"), [("tokenizer.ggml.pre", "unheard-of"), ("tokenizer.ggml.model", "rwkv")])
def test_an_unknown_vocabulary_is_named_and_never_guessed(key, value, tiny, tmp_path):
    path = write_gguf(tiny, tmp_path / "model.gguf", edit=lambda writer: writer.add_string(key, value))
    with pytest.raises(UnsupportedError, match=value):
        Tokenizer(path)
    assert value in inspect(path)["problem"]


def test_ends_of_turns_are_known_by_their_text_whatever_their_type(tiny, tmp_path):
    def edit(writer):
        tokens, types = (list(writer.kv_data[0][f"tokenizer.ggml.{key}"].value) for key in ("tokens", "token_type"))
        writer.add_token_list([*tokens, "<end_of_turn>", "</s>", "<eos>"])
        writer.add_token_types([*types, 1, 4, 3])

    tokenizer = Tokenizer(write_gguf(tiny, tmp_path / "model.gguf", edit=edit))
    assert (tokenizer.encode("<end_of_turn>"), tokenizer.end_tokens) == ([384], {1, 384, 386})


def test_harmony_ends_at_a_return_or_a_call_and_never_at_the_end_of_a_message(tiny_copy):
    pipeline = tokenizers.Tokenizer.from_file(str(tiny_copy / "tokenizer.json"))
    pipeline.add_special_tokens(["<|return|>", "<|end|>", "<|call|>"])
    pipeline.save(str(tiny_copy / "tokenizer.json"))

    def edit(writer):
        tokens, types = (list(writer.kv_data[0][f"tokenizer.ggml.{key}"].value) for key in ("tokens", "token_type"))
        writer.add_token_list([*tokens[:384], "<|return|>", "<|end|>", "<|call|>"])
        writer.add_token_types([*types[:384], 3, 3, 3])

    for source in (tiny_copy, write_gguf(tiny_copy, tiny_copy.parent / "harmony.gguf", edit=edit)):
        assert Tokenizer(source).end_tokens == {1, 384, 386}


def test_gemma_4s_vocabulary_merges_as_listed_and_always_adds_bos(tiny, tmp_path):
    pieces = ["<bos>", "<eos>", "<turn|>", "<|tool_response>", "<0xC3>", "<0xA9>", *"\n▁ab", "\n\n", "▁a", "ab"]

    def edit(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(pieces)
        writer.add_token_types([3, 3, 3, 4, 6, 6, *7 * [1]])
        writer.add_token_merges(["\n \n", "a b", "▁ a"])
        writer.add_add_bos_token(False)

    tokenizer = Tokenizer(write_gguf(tiny, tmp_path / "model.gguf", edit=edit))
    ids = tokenizer.encode(text := "a ab a\n\né", add_special=True)
    assert [pieces[token] for token in ids] == ["<bos>", "a", "▁", "ab", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    assert (streamed(tokenizer, ids), tokenizer.end_tokens) == (text, {1, 2, 3})


def test_empty_text_has_no_ids_where_there_is_no_bos(tiny_copy):
    edit_json(tiny_copy / "tokenizer_config.json", bos_token=None)
    assert Tokenizer(tiny_copy).encode("", add_special=True) == []


def test_a_token_that_only_the_tokenizers_settings_list_has_transformers_id(tiny_copy):
    listed = {"384": {"content": "<|extra|>", "special": True}, "385": {"content": "<word>", "special": False}}
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|extra|>")
    ours, text = Tokenizer(tiny_copy), "a<|extra|>b<word>"
    assert ours.encode(text) == AutoTokenizer.from_pretrained(tiny_copy).encode(text, add_special_tokens=False)
    assert (ours.token_bytes(384), ours.token_bytes(385), 384 in ours.end_tokens) == (b"", b"<word>", True)
