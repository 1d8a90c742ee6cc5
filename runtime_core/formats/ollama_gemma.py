"""Reads Ollama's own conversion of Gemma 3, which includes the vision tower, and renames or omits some keys."""

from runtime_core.formats.gguf_file import GGUF

_SCALED_CONTEXT = 131_072  # the sizes of Gemma 3 that have this context scale RoPE by 8


def in_llama_cpps_form(file: GGUF) -> GGUF:
    """Drop the vision tensors, and fill in the keys that llama.cpp's converter would have written."""
    metadata, tensors = file
    text_tensors = {name: weight for name, weight in tensors.items() if not name.startswith(("v.", "mm."))}
    if len(text_tensors) == len(tensors) and "gemma3.rope.freq_base" in metadata:
        return file
    implied = {
        "gemma3.rope.freq_base": metadata.get("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": metadata.get("gemma3.rope.local.freq_base", 1e4),
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    if metadata.get("gemma3.context_length") == _SCALED_CONTEXT:
        implied["gemma3.rope.scaling.factor"] = 8.0
    return implied | metadata, text_tensors
