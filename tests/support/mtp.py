"""MTP heads for tiny models, and a reference for them that is put together from transformers' own layers."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from runtime_core.drafts.drafters import Eagle3Drafter
from tests.support.reference import load_reference
from tests.support.tiny import VOCAB_SIZE, edit_json

_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}
_NEMOTRON_NAMES = {part: f"layers.0.{part}" for part in _QWEN_NAMES} | {"shared_head.norm": "layers.1.final_layernorm"}
# The settings of a model that has only a head's layers.
_ONLY_THE_HEAD = {
    "qwen3_5_text": {"layer_types": ["full_attention"]},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
}


def add_head(folder, seed=0):
    """Give a saved model, which ends with attention and an MLP or experts, a random head.

    Returns its tensors, by their names in a model that has only the head's layers.
    """
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    is_qwen, is_nemotron = ("qwen" in config["model_type"], config["model_type"] == "nemotron_h")
    layers, width = config.get("num_hidden_layers") or len(config["layers_block_type"]), config["hidden_size"]
    first = layers - 1 - is_nemotron
    shapes = {
        f"layers.{int(found[1]) - first}.{found[2]}": values.shape
        for name, values in tensors.items()
        if (found := re.fullmatch(r"\w+\.layers\.(\d+)\.(.*)", name)) and int(found[1]) >= first
    }
    shapes |= {f"{part}.weight": (width, 2 * width) if part == "eh_proj" else (width,) for part in _QWEN_NAMES}
    torch.manual_seed(seed)
    head = {}
    for name, shape in shapes.items():
        spread = 0.2 if len(shape) == 1 else 1.5 * shape[-1] ** -0.5
        head[name] = torch.randn(shape) * spread + ("norm" in name and not is_qwen)
        if is_qwen or is_nemotron:
            part = (_QWEN_NAMES if is_qwen else _NEMOTRON_NAMES).get(name.removesuffix(".weight"))
            tensors[f"mtp.{part}.weight" if part else f"mtp.{name}"] = head[name]
        else:
            tensors[f"model.layers.{layers}.{name.removeprefix('layers.0.')}"] = head[name]
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1})
    return head


def make_predictable(folder, *, from_embedding, from_state):
    """Make a Qwen with a head count upwards, and its head too, if it mixes its two inputs with these weights.

    Embeddings lie on circles, so that one rotation leads from each token's to the next one's. No layer adds anything.
    """
    tensors = load_file(folder / "model.safetensors")
    width = len(tensors["model.norm.weight"])
    turns = 2 * np.pi / VOCAB_SIZE * np.random.default_rng(0).permutation(np.arange(1, VOCAB_SIZE // 2))[: width // 2]
    angles = np.outer(np.arange(VOCAB_SIZE), turns)
    table = np.hstack([np.cos(angles), np.sin(angles)])
    cos, sin = np.diag(np.cos(turns)), np.diag(np.sin(turns))
    fc = np.hstack([from_embedding * np.eye(width), from_state * np.block([[cos, -sin], [sin, cos]])])
    for name, values in tensors.items():
        if any(part in name for part in ("norm", "o_proj", "out_proj", "down_proj")):
            values.zero_()
    given = {"model.embed_tokens": table, "lm_head": np.roll(table, 1, axis=0), "mtp.fc": fc}
    tensors |= {f"{name}.weight": torch.tensor(values, dtype=torch.float32) for name, values in given.items()}
    save_file(tensors, folder / "model.safetensors")


@torch.no_grad()
def reference_chain(folder, head, tokens, guesses):
    """The head's logits for the first guess after `tokens`, and for one after each of `guesses`."""
    model = load_reference(folder)
    config = model.config
    layers = _head_as_a_model(folder, head, config.model_type).model

    def norm(name, x):
        gain = head[f"{name}.weight"] + ("qwen" in config.model_type)
        epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        return torch.nn.functional.rms_norm(x, x.shape[-1:], gain, epsilon)

    states, logits = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, []
    for count in range(len(guesses) + 1):
        embedded = model.get_input_embeddings()(torch.tensor([tokens[1:] + guesses[:count]]))
        joined = torch.cat([norm("enorm", embedded), norm("hnorm", states)], dim=2)
        own = layers(inputs_embeds=joined @ head["eh_proj.weight"].T, use_cache=False).last_hidden_state[:, -1:]
        states = torch.cat([states, own], dim=1)
        logits.append(model.lm_head(own)[0, 0].numpy())
    return np.stack(logits)


def _head_as_a_model(folder, head, model_type):
    """It goes through a file, since transformers stacks the experts only as it loads them."""
    prefix, norm = ("backbone", "norm_f") if model_type == "nemotron_h" else ("model", "norm")
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: values for name, values in tensors.items() if not re.search(r"\.layers\.|^mtp", name)}
    tensors |= {f"{prefix}.{name}": values for name, values in head.items() if name.startswith("layers.")}
    with tempfile.TemporaryDirectory() as own:
        save_file(tensors | {f"{prefix}.{norm}.weight": head["shared_head.norm.weight"]}, f"{own}/model.safetensors")
        edit_json(Path(shutil.copy(folder / "config.json", own)), num_hidden_layers=1, **_ONLY_THE_HEAD[model_type])
        return load_reference(own)


def first_chain(llm, prompt, monkeypatch):
    """Our head's logits for its first three guesses, with the tokens before them and the guesses."""
    rows, read = [], Eagle3Drafter._read

    def reading(self, sequence, outputs):
        rows.append(outputs["logits"][0].copy())
        return read(self, sequence, outputs)

    with monkeypatch.context() as patch:
        patch.setattr(Eagle3Drafter, "_read", reading)
        result = llm.generate(prompt, max_tokens=5, temperature=0, ignore_eos=True, num_assistant_tokens=3)
    logits = np.stack(rows[:3])
    return logits, prompt + result.token_ids[:1], logits[:2].argmax(axis=1).tolist()


def keep_only_the_head(writer):
    """An `edit` for `write_gguf` that makes an mtp-*.gguf file."""
    tensors = writer.tensors[0]
    own = next(name for name in tensors if "nextn" in name).partition("nextn")[0]
    for name in [name for name in tensors if name.startswith("blk.") and not name.startswith(own)]:
        del tensors[name]
