"""Reads Ollama's own conversion of Qwen3.5, which includes the vision tower, and names one tensor differently."""

from dataclasses import replace

from runtime_core.formats.gguf_file import GGUF


def in_llama_cpps_form(file: GGUF) -> GGUF:
    """Also drop an MTP head that was left under the names of its safetensors, since its form is not known."""
    metadata, tensors = file
    text_tensors = {}
    for name, weight in tensors.items():
        if name.endswith(".ssm_dt"):
            weight = replace(weight, name=f"{name}.bias")
        if not name.startswith(("v.", "mm.", "mtp.")):
            text_tensors[weight.name] = weight
    return metadata, text_tensors
