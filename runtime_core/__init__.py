"""An inference runtime for language models, in which each kind of hardware is a plugin."""

import importlib
from typing import TYPE_CHECKING, Any

from runtime_core import compat as compat
from runtime_core.errors import (
    ClosedError,
    DeviceError,
    Error,
    ModelError,
    OptionError,
    OutOfMemory,
    Overloaded,
    PromptError,
    PromptTooLong,
    UnsupportedError,
)
from runtime_core.tracing import TRACE

if TYPE_CHECKING:
    from runtime_core.answers import Reply, ToolCall
    from runtime_core.engine import Chunk, Request, Result, TokenLogprobs
    from runtime_core.llm import LLM
    from runtime_core.options.generation import GenerationOptions, check_options
    from runtime_core.reports import cache_info, clear_cache, devices, inspect
    from runtime_core.reports.downloads import list_models, pull_model, remove_models
    from runtime_core.text import Tokenizer

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "TRACE",
    "Chunk",
    "ClosedError",
    "DeviceError",
    "Error",
    "GenerationOptions",
    "ModelError",
    "OptionError",
    "OutOfMemory",
    "Overloaded",
    "PromptError",
    "PromptTooLong",
    "Reply",
    "Request",
    "Result",
    "TokenLogprobs",
    "Tokenizer",
    "ToolCall",
    "UnsupportedError",
    "cache_info",
    "check_options",
    "clear_cache",
    "devices",
    "inspect",
    "list_models",
    "pull_model",
    "remove_models",
]

# The module of each name that is imported on first use. NumPy takes time and starts threads, which `--help` avoids.
_LAZY_MODULES = {
    **dict.fromkeys(["Chunk", "Request", "Result", "TokenLogprobs"], "engine"),
    **dict.fromkeys(["GenerationOptions", "check_options"], "options.generation"),
    **dict.fromkeys(["Reply", "ToolCall"], "answers"),
    "LLM": "llm",
    "Tokenizer": "text",
    **dict.fromkeys(["cache_info", "clear_cache", "devices", "inspect"], "reports"),
    **dict.fromkeys(["list_models", "pull_model", "remove_models"], "reports.downloads"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
