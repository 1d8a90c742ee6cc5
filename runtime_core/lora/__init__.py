"""LoRA adapters: matching their matrices to a decoder's products, and choosing among them for each request."""

from runtime_core.lora.adapters import Adapters, AdapterSource

__all__ = ["AdapterSource", "Adapters"]
