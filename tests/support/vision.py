"""Tiny random models that see, built by transformers, and its answers for conversations with pictures."""

import base64
import copy
import io
import json
import re
import shutil

import gguf
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support.convert import write_gguf
from tests.support.families import GEMMA, HYBRIDS
from tests.support.reference import log_softmax
from tests.support.tiny import _SHAPE, VOCAB_SIZE, _tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_GEMMA4_TEXT = {"head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 4, "sliding_window": 90}
_GEMMA4_TEXT |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "pad_token_id": VOCAB_SIZE + 3}
_GEMMA4_TOWER = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_GEMMA4 = {
    "model_type": "gemma4",
    "tokens": ["<|image|>", "<|image>", "<image|>", "<pad>"],
    "in_template": "<|image|>",
    "processor": ("Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70}),
}
# The first of `tokens` is the one that transformers puts in the place of an image's rows.
SEEING = {
    "SmolVLM": {
        "model_type": "idefics3",
        "text": {"model_type": "llama"},
        "vision": _VIT | {"image_size": 32},
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>"],
        "in_template": "<image>",
        "processor": (
            "Idefics3ImageProcessorPil",
            _LEVELS | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
    },
    "Gemma 3": {
        "model_type": "gemma3",
        "text": GEMMA | {"sliding_window": 40},
        "vision": _VIT | {"image_size": 48, "vision_use_head": False},
        "outer": {"mm_tokens_per_image": 36},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "in_template": "<start_of_image>",
        "processor": (
            "Gemma3ImageProcessorPil",
            _LEVELS | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
        ),
    },
    "Qwen3.5": {
        "model_type": "qwen3_5",
        "text": HYBRIDS["Qwen3.5"],
        "vision": {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4}
        | {"out_hidden_size": 64, "num_position_embeddings": 36},
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "in_template": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": (
            "Qwen2VLImageProcessorPil",
            _LEVELS | {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 60 * 64}},
        ),
    },
    "Gemma 4": _GEMMA4
    | {
        "text": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        "vision": _GEMMA4_TOWER | {"standardize": True},
    },
    "Gemma 4 E2B": _GEMMA4
    | {
        "text": _GEMMA4_TEXT
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE + 32, "num_kv_shared_layers": 2},
        "vision": _GEMMA4_TOWER | {"use_clipped_linears": True},
    },
    "Gemma 4 12B": _GEMMA4
    | {
        "model_type": "gemma4_unified",
        "outer": {"audio_config": {}},
        "text": _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"},
        "vision": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80},
    },
}


def save_seeing(folder, name):
    spec = SEEING[name]
    torch.manual_seed(0)
    text = _SHAPE | {"vocab_size": VOCAB_SIZE + 32} | spec["text"]
    token = {"image_token_index" if spec["model_type"] == "gemma3" else "image_token_id": VOCAB_SIZE}
    settings = copy.deepcopy({"text_config": text, "vision_config": spec["vision"], **spec.get("outer", {})})
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(spec["model_type"], **settings, **token))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            plain_gains = (
                "linear_attn" in key or re.search("visual|vision_tower", key) or "gemma4" in spec["model_type"]
            )
            adds_one = spec["model_type"] in ("gemma3", "qwen3_5") and not plain_gains
            is_gain = re.search(r"(norm\d?|ln\d)\.weight", key) and not adds_one
            fan_in = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.normal_(-4 if key.endswith("dt_bias") else bool(is_gain), 0.2 if weight.ndim == 1 else fan_in**-0.5)
        for key, value in model.named_buffers():
            if key.endswith(("put_min", "put_max", "std_bias", "std_scale")):
                value.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
    model.save_pretrained(folder)
    tokenizer = _tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": spec["tokens"]})
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", spec["in_template"])
    tokenizer.save_pretrained(folder)
    _processor(name).save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    """Smooth random colours, so that a wrong resize or a wrong order of patches shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()}"


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


class Reference:
    """transformers on a folder of `save_seeing`, with its own preprocessing."""

    def __init__(self, folder, name):
        self._name = name
        self._model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def logprobs(self, messages, answer):
        """The number of tokens in the prompt, and the log-probabilities from which each of `answer` is drawn."""
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        inputs, texts = self._preprocessed([part["image"] for part in parts if "image" in part])
        prompt = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        first, *rest = prompt.split(SEEING[self._name]["in_template"])
        prompt = first + "".join(image + text for image, text in zip(texts, rest, strict=True))
        tokens = self._tokenizer.encode(prompt, add_special_tokens=False)
        ids = torch.tensor([tokens + list(answer[:-1])])
        if self._name != "SmolVLM":
            inputs["token_type_ids" if self._name == "Gemma 3" else "mm_token_type_ids"] = (ids == VOCAB_SIZE).long()
        if self._name == "Gemma 4 12B":  # its `forward` alone makes every layer two-way, unlike this and llama.cpp
            given = self._model.config, torch.empty(1, ids.shape[1], 0), None, None, torch.arange(ids.shape[1])[None]
            inputs["attention_mask"] = self._model.create_masks_for_generate(*given, inputs["mm_token_type_ids"])
        with torch.no_grad():
            return len(tokens), log_softmax(self._model(input_ids=ids, **inputs).logits[0, len(tokens) - 1 :])

    def _preprocessed(self, images):
        """The model's inputs, and the text that stands for each picture."""
        name, processor = self._name, _processor(self._name)
        if name == "SmolVLM":
            inputs = dict(processor([images], return_row_col_info=True, return_tensors="pt"))
            whole = transformers.Idefics3Processor(processor, self._tokenizer, image_seq_len=16)
            texts = [whole.replace_image_token(inputs, index) for index in range(len(images))]
            return {"pixel_values": inputs["pixel_values"]}, texts
        if name == "Gemma 4 12B":  # its own processor needs torchvision, and amounts to this
            processor = type(processor)(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70)
        inputs = dict(processor(images, return_tensors="pt"))
        row, start, end = SEEING[name]["tokens"][:3]
        if name == "Gemma 3":
            return {"pixel_values": inputs["pixel_values"]}, [f"\n\n{start}{row * 36}{end}\n\n"] * len(images)
        counts = inputs["image_grid_thw"].prod(1) // 4 if name == "Qwen3.5" else inputs.pop("num_soft_tokens_per_image")
        return inputs, [f"{start}{row * int(count)}{end}" for count in counts]


def write_text_part(folder, path):
    """SmolVLM's decoder as a GGUF file."""
    text = shutil.copytree(folder, folder.with_name(f"{folder.name}-text"))
    tensors = load_file(text / "model.safetensors")
    kept = {key.replace("text_model.", ""): x for key, x in tensors.items() if not re.search("vision|connector", key)}
    save_file(kept, text / "model.safetensors")
    (text / "config.json").write_text(json.dumps(json.loads((text / "config.json").read_text())["text_config"]))
    return write_gguf(text, path)


def write_mmproj(folder, path, *, swapped=False):
    """SmolVLM's tower under the names that the `gguf` package gives. Older files have the MLP's two names `swapped`."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type("idefics3")
    sizes = {"image_size": 32, "patch_size": 4, "embedding_length": 32, "block_count": 2, "head_count": 2}
    sizes |= {"projection_dim": 64, "projector_scale_factor": 2, "preproc_image_size": 64}
    for key, value in (sizes | _LEVELS | {"attention_layernorm_eps": 1e-6}).items():
        getattr(writer, f"add_vision_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    for key, values in load_file(folder / "model.safetensors").items():
        if name := "text_model" not in key and names.get_name(key, (".weight", ".bias")):
            other = name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
            writer.add_tensor(other if swapped else name, values)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def _processor(name):
    kind, settings = SEEING[name]["processor"]
    return getattr(transformers, kind)(**settings)
