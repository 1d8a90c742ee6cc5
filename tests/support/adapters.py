"""Random LoRA adapters, made and run by peft, and written as GGUF in the way of llama.cpp's converter."""

import json
import re

import gguf
import peft
import torch
from safetensors.numpy import load_file

from runtime_core import LLM
from tests.support.convert import adjacent_pairs
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import random_tokens

_LEFT_ALONE = re.compile(r"expert|kv_b_proj|lm_head|router|\.gate$|mixer\.out_proj")  # peft refuses the last


def save_adapter(base, folder, *, seed=0, **config):
    """Returns peft's model with the adapter. By default it adapts every matrix of the layers that we can."""
    model = load_reference(base)
    usual = [name for name, x in model.named_modules() if type(x) is torch.nn.Linear and not _LEFT_ALONE.search(name)]
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 6, "lora_alpha": 9, "target_modules": usual} | config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.15)
    model.save_pretrained(folder)
    return model.eval()


def write_gguf_adapter(folder, path, *, architecture="llama", head_size=16):
    config = json.loads((folder / "adapter_config.json").read_text())
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, config["lora_alpha"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, side, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        if side == "lora_B" and module.endswith(("q_proj", "k_proj")):
            values = values[adjacent_pairs(len(values), head_size)]
        writer.add_tensor(f"{names.get_name(module)}.weight.{side.lower()}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_adapters_share_a_step(device, base, folder):
    """For a device that computes in 16 bits. One adapter includes the head, from which a device may pick tokens."""
    references = {"a": save_adapter(base, folder / "a"), None: load_reference(base)}
    references["b"] = save_adapter(base, folder / "b", seed=1, r=3, target_modules=["v_proj", "lm_head"])
    prompt = random_tokens(20)
    with LLM(base, device=device, lora={name: folder / name for name in "ab"}) as llm:
        options = {"max_tokens": 6, "ignore_eos": True}
        results = llm._results([llm._prepare(prompt, options | {"lora": name}) for name in references])
    assert len({tuple(result.token_ids) for result in results}) == 3
    for reference, result in zip(references.values(), results, strict=True):
        logits = reference_logits(reference, prompt + result.token_ids)[len(prompt) - 1 : -1]
        assert (logits.max(axis=1) - logits[range(6), result.token_ids]).max() < 0.05
