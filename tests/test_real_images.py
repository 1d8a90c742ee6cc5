"""SmolVLM-256M-Instruct, from the hub, against transformers."""

import huggingface_hub
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from runtime_core import LLM
from tests.support.reference import log_softmax
from tests.support.sweeps import EVERYTHING
from tests.support.vision import asking, picture

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sign(width, height):
    image = picture(width, height).point(lambda level: 200 + level // 5)
    ImageDraw.Draw(image).text((width / 20, height / 20), "Exit 42", fill="red", font_size=min(width / 5, height * 0.7))
    return image


SHAPES = {"wide": sign(900, 200), "tall": sign(300, 1300), "tiny": Image.new("RGB", (3, 2), "blue")}


@pytest.fixture(scope="module")
def folder():
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def smol(folder):
    with LLM(folder) as llm:
        yield llm


def inputs_of(folder, message):
    processor = AutoProcessor.from_pretrained(folder)
    return processor.apply_chat_template(
        [message], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def test_prompt_ids_equal_transformers(folder, smol):
    sizes = [(1, 1), (512, 512), (513, 2047), (1023, 341), (30, 9000)]
    messages = [asking(image, "What is this?") for image in (*SHAPES.values(), *(picture(*size) for size in sizes))]
    for message in (*messages, asking("Compare", SHAPES["wide"], SHAPES["tall"], "please.")):
        assert smol.tokenize(smol.apply_chat_template([message])) == inputs_of(folder, message)["input_ids"][0].tolist()


def test_it_reads_a_sign(smol):
    assert "42" in smol.chat([asking(SHAPES["wide"], "Describe this picture.")], max_tokens=24, temperature=0).text


@pytest.mark.skipif(not EVERYTHING, reason="transformers takes long over this tower; `nox -s matrix` runs it")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_greedy_answer_equals_transformers_but_for_near_ties(shape, folder, smol):
    # Asked to describe the tall one, the model begins with its background, in transformers too.
    message = asking(SHAPES[shape], "What does the text say?" if shape == "tall" else "Describe this picture.")
    answer = smol.chat([message], max_tokens=24, temperature=0)
    inputs = inputs_of(folder, message)
    tokens = torch.cat([inputs["input_ids"], torch.tensor([answer.token_ids[:-1]])], dim=1)
    with torch.no_grad():
        reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        logits = reference(tokens, pixel_values=inputs["pixel_values"], logits_to_keep=len(answer.token_ids)).logits
    for row, token in zip(log_softmax(logits[0]), answer.token_ids, strict=True):
        assert row[token] > row.max() - 0.05
    assert ("blue" if shape == "tiny" else "42") in answer.text
