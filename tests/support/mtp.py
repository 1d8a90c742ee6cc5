"""MTP heads for tiny models, and a reference for them that is put together from transformers' own layers."""

import copy
import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from runtime_core.drafts.drafters import Eagle3Drafter
from tests.support.reference import load_reference
from tests.support.tiny import VOCAB_SIZE, edit_json

_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


def add_head(folder, seed=0):
    """Give a saved model, whose last layer has attention, a random head. Returns its tensors by their own names."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    layers, width, is_qwen = config["num_hidden_layers"], config["hidden_size"], "qwen" in config["model_type"]
    last = f"model.layers.{layers - 1}."
    shapes = {name.removeprefix(last): values.shape for name, values in tensors.items() if name.startswith(last)}
    shapes |= {f"{part}.weight": (width, 2 * width) if part == "eh_proj" else (width,) for part in _QWEN_NAMES}
    torch.manual_seed(seed)
    head = {}
    for name, shape in shapes.items():
        spread = 0.2 if len(shape) == 1 else 1.5 * shape[-1] ** -0.5
        head[name] = torch.randn(shape) * spread + ("norm" in name and not is_qwen)
        part = _QWEN_NAMES.get(name.removesuffix(".weight"))
        in_qwen = f"mtp.{part}.weight" if part else f"mtp.layers.0.{name}"
        tensors[in_qwen if is_qwen else f"model.layers.{layers}.{name}"] = head[name]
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
    """The head's logits for a dense Qwen's first guess after `tokens`, and for one after each of `guesses`."""
    model = load_reference(folder)
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    layer = AutoModelForCausalLM.from_config(config).model.eval()
    layer.layers[0].load_state_dict({name: head[name] for name in layer.layers[0].state_dict()})
    layer.norm.weight.copy_(head["shared_head.norm.weight"])

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + head[f"{name}.weight"], config.rms_norm_eps)

    states, logits = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for count in range(len(guesses) + 1):
        embedded = model.model.embed_tokens(torch.tensor([tokens[1:] + guesses[:count]]))
        joined = torch.cat([norm("enorm", embedded), norm("hnorm", states)], dim=2)
        own = layer(inputs_embeds=joined @ head["eh_proj.weight"].T).last_hidden_state[:, -1:]
        states = torch.cat([states, own], dim=1)
        logits.append(model.lm_head(own)[0, 0].numpy())
    return np.stack(logits)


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
