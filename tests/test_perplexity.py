"""`perplexity`, against transformers on a tiny model, and against llama-perplexity on a real one."""

import json
import re
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from runtime_core import LLM
from runtime_core.cli import main, perplexity
from tests.support.adapters import save_adapter
from tests.support.convert import quantised, write_gguf
from tests.support.families import GEMMA, HYBRIDS
from tests.support.reference import PASSAGE, load_reference, log_softmax, reference_logits
from tests.support.tiny import BOS, VOCAB_SIZE, save_tiny

TEXT = Path(__file__).parent / "support/passage.txt"
CONTEXT = 65  # odd, so that the halves differ
FLAGS = ("-f", TEXT, "-c", CONTEXT, "--chunks", 3, "--device", "numpy")


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["perplexity", *map(str, arguments)]) == status
        written = capsys.readouterr()
        return written.err if status else json.loads(written.out) if "--json" in arguments else written.out

    return run


def scored(reference, folder, *, bos=()):
    """Returns transformers' log-probabilities at the scored positions, and those of the text's own tokens."""
    tokens = [*bos, *AutoTokenizer.from_pretrained(folder).encode(PASSAGE, add_special_tokens=False)]
    chunks = np.reshape(tokens[: 3 * CONTEXT], (3, CONTEXT))
    chunks[:, : len(bos)] = bos
    rows = np.concatenate([log_softmax(reference_logits(reference, chunk))[32:-1] for chunk in chunks])
    return rows, rows[np.arange(len(rows)), chunks[:, 33:].ravel()]


def standard_error(samples):
    return np.sqrt(np.var(samples) / (len(samples) - 1))


def estimate(value, uncertainty):
    return pytest.approx({"value": value, "uncertainty": uncertainty}, rel=1e-3, abs=1e-7)


def perplexity_of(log_probabilities):
    value = np.exp(-log_probabilities.mean())
    return estimate(value, value * standard_error(log_probabilities))


def test_every_figure_against_transformers(command, tiny, tiny_reference, tmp_path):
    """The adapter makes the model differ from its base, which does not get it."""
    q, q_text = scored(save_adapter(tiny, tmp_path / "adapter"), tiny)
    p, p_text = scored(tiny_reference, tiny)
    divergences = torch.kl_div(torch.tensor(q), torch.tensor(p), log_target=True).sum(dim=1).numpy()
    delta, same = np.exp(q_text) - np.exp(p_text), p.argmax(axis=1) == q.argmax(axis=1)
    rms = np.sqrt(np.mean(delta**2))
    percentiles = dict(zip(["median", "p90", "p99", "p99.9", "max"], [50, 90, 99, 99.9, 100], strict=True))
    assert divergences.mean() > 0.01

    flags = (*FLAGS, "--lora", tmp_path / "adapter", "--base", tiny)
    report = command(tiny, *flags, "--json")
    assert report == {
        "model": str(tiny),
        "device": "numpy:CPU",
        "base": str(tiny),
        "base_device": "numpy:CPU",
        "ctx_size": CONTEXT,
        "chunks": 3,
        "scored_tokens": 96,
        "perplexity": perplexity_of(q_text),
        "base_perplexity": perplexity_of(p_text),
        "perplexity_ratio": perplexity_of(q_text - p_text),
        "kl_divergence": estimate(divergences.mean(), standard_error(divergences)),
        "kl_divergence_percentiles": pytest.approx(
            {name: np.percentile(divergences, rank) for name, rank in percentiles.items()}, rel=1e-3
        ),
        "delta_p": estimate(delta.mean(), standard_error(delta)),
        "delta_p_rms": estimate(rms, standard_error(delta**2) / (2 * rms)),
        "same_top": estimate(same.mean(), standard_error(same)),
    }
    assert re.search(rf"KL divergence +{report['kl_divergence']['value']:.6f} \+/- ", command(tiny, *flags))


def test_each_chunk_begins_with_bos_if_the_model_wants_one(command, tiny_copy, tiny_reference):
    pipeline = tokenizers.Tokenizer.from_file(path := str(tiny_copy / "tokenizer.json"))
    pipeline.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", BOS)])
    pipeline.save(path)
    expected = perplexity_of(scored(tiny_reference, tiny_copy, bos=[BOS])[1])
    assert command(tiny_copy, *FLAGS, "--json")["perplexity"] == expected


@pytest.mark.parametrize("config", [{}, GEMMA, next(iter(HYBRIDS.values()))], ids=["plain", "window", "recurrent"])
def test_logits_in_slices_give_the_same_figure(config, command, tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "_LOGITS_AT_ONCE", 7 * VOCAB_SIZE)
    model = save_tiny(tmp_path, **config)
    assert command(model, *FLAGS, "--json")["perplexity"] == perplexity_of(scored(load_reference(model), model)[1])


def test_a_long_chunk_never_has_all_its_logits_in_memory(command, tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "_LOGITS_AT_ONCE", 2**17)
    model = save_tiny(tmp_path, vocab_size=2**15, hidden_size=32)
    flags = (model, "-f", TEXT, "--chunks", 1, "--device", "numpy", "--base", model)

    def peak(context):
        tracemalloc.start()
        try:
            command(*flags, "-c", context)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(16)
    assert peak(128) - short < 2**22  # all of its logits would take 16 MiB


@pytest.mark.parametrize("flags", [("--quantize", "q4_0"), ("--kv-type", "f32")])
def test_the_base_is_taken_as_it_is_stored(flags, command, tiny, tiny_reference, monkeypatch):
    loaded, load = [], LLM.__init__

    def record(llm, model, **options):
        loaded.append(options)
        load(llm, model, **options)

    monkeypatch.setattr(LLM, "__init__", record)
    report = command(tiny, *FLAGS, *flags, "--base-device", "numpy", "--json")
    assert [flags[1] in options.values() for options in loaded] == [True, False]
    assert report["base_perplexity"] == perplexity_of(scored(tiny_reference, tiny)[1])


def test_the_base_has_its_own_device(command, tiny, tiny_gguf, backend):
    report = command(tiny, *FLAGS, "--base", tiny_gguf, "--base-device", backend, "--json")
    assert (report["device"], report["base_device"]) == ("numpy:CPU", backend)
    assert abs(report["kl_divergence"]["value"]) < 1e-3


def test_a_model_does_not_diverge_from_itself_with_a_padded_head(command, tiny, tiny_copy):
    padded = load_reference(tiny)
    padded.resize_token_embeddings(VOCAB_SIZE + 64, mean_resizing=False)
    padded.save_pretrained(tiny_copy)
    for model, base in [(tiny, tiny_copy), (tiny_copy, tiny)]:
        assert abs(command(model, *FLAGS, "--base", base, "--json")["kl_divergence"]["value"]) < 1e-9


@pytest.mark.parametrize("splits_words", [True, False])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(splits_words, monkeypatch):
    """Both tokenizers put a space before a text. The second has tokens that span words."""
    monkeypatch.setattr(perplexity, "_PIECE", 300)
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if splits_words:
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    pipeline.train_from_iterator([PASSAGE], trainers.BpeTrainer(vocab_size=400, show_progress=False))
    text = 3 * PASSAGE + " " * 700 + "12" * 400 + PASSAGE
    pieces = list(perplexity._tokenize_in_pieces(lambda piece: pipeline.encode(piece).ids, text))
    assert len(pieces) > 15
    assert [token for piece in pieces for token in piece] == pipeline.encode(text).ids


def test_a_short_text_is_refused_and_its_last_newline_does_not_count(command, tiny, tmp_path):
    (path := tmp_path / "text").write_text("1234567\n")
    assert "the text has 7 tokens, and one chunk needs 512" in command(tiny, "-f", path, status=1)
    path.write_text("1234567\n\n")
    assert command(tiny, "-f", path, "-c", 8, "--chunks", 5, "--device", "numpy", "--json")["chunks"] == 1


def test_another_vocabulary_is_refused(command, tiny, tiny_copy):
    document = json.loads((path := tiny_copy / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(document))
    error = command(tiny, *FLAGS, "--base", tiny_copy, status=1)
    assert re.search(r"another vocabulary than the model: token \d+ is 'b', and not 'a'", error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "--file"), ((*FLAGS, "-c", 4), "at least 8 tokens"), ((*FLAGS, "--draft", "ngram"), "leave the draft out")],
)
def test_wrong_usage(flags, message, command, tiny):
    assert message in command(tiny, *flags, status=2)


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama-perplexity, as from conda-forge")
@pytest.mark.all_threads
def test_beside_llama_perplexity(command, tmp_path):
    folder = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    base = write_gguf(folder, tmp_path / "base.gguf")
    model = write_gguf(folder, tmp_path / "model.gguf", encode=quantised("Q4_0"))
    flags = ["-f", str(Path(__file__).parent.parent / "docs/architecture.md"), "--chunks", "4"]
    peer = ["llama-perplexity", *flags, "--kl-divergence-base", tmp_path / "logits", "-m"]
    output = "".join(
        subprocess.check_output([*peer, *rest], stderr=subprocess.STDOUT, encoding="utf-8", errors="replace")
        for rest in ([base], [model, "--kl-divergence"])
    )
    report = command(model, *flags, "--base", base, "--json")
    # Each runtime rounds the quantised model's activations in its own way.
    for name, label, scale, tolerance in [
        ("base_perplexity", "Final estimate: PPL =", 1, 0.002),
        ("perplexity", "Mean PPL(Q)  ", 1, 0.02),
        ("kl_divergence", "Mean    KLD:", 1, 0.08),
        ("delta_p_rms", "RMS Δp", 100, 0.08),
        ("same_top", "Same top p:", 100, 0.08),
    ]:
        theirs = re.search(rf"{re.escape(label)}[ :]*([\d.]+) (?:±|\+/-) +([\d.]+)", output).groups()
        assert list(report[name].values()) == pytest.approx([float(x) / scale for x in theirs], rel=tolerance), name
