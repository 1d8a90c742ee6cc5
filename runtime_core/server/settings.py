"""The server's settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import runtime_core
from runtime_core.options.defaults import DRAIN_SECONDS, MAX_BODY_BYTES, MAX_QUEUE, MODELS_MAX, STALL_SECONDS

_KEY_VARIABLES = ("RUNTIME_CORE_API_KEY", "LLAMA_API_KEY")  # the second keeps llama-server's key in force


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str = "model"  # the model's name in replies; `Models` has its own names
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # generation options, which a request overrides
    max_queue: int = MAX_QUEUE  # answers that wait beyond those that run together
    max_body_bytes: int = MAX_BODY_BYTES
    stall_seconds: float = STALL_SECONDS  # a step that runs longer is taken for a stuck device
    drain_seconds: float = DRAIN_SECONDS  # the time that running answers get after SIGTERM
    log_prompts: bool = False
    models_max: int = MODELS_MAX  # of several models, the most that are loaded at once; with 0, memory alone decides
    idle_seconds: float | None = None  # of several models, one is unloaded after so long without a request
    open_page: bool = False  # open the chat page in the browser once the server is ready

    def __post_init__(self) -> None:
        for name in ("api_keys", "allowed_origins"):
            values = getattr(self, name)
            if isinstance(values, str) or not all(isinstance(value, str) and value.strip() for value in values):
                raise runtime_core.OptionError(
                    f"{name} has an empty entry, or is no list", remedy="give a list of texts"
                )
        floors = {"max_queue": 0, "max_body_bytes": 1, "stall_seconds": 0.001, "drain_seconds": 0, "models_max": 0}
        for name, least in (floors if self.idle_seconds is None else floors | {"idle_seconds": 0.001}).items():
            if not getattr(self, name) >= least:
                raise runtime_core.OptionError(f"{name} is {getattr(self, name)}", remedy=f"use at least {least}")
        runtime_core.check_options(**self.defaults)


def keys_from_the_environment() -> list[str]:
    """Return the API keys in the first variable that is set.

    An empty variable gives an empty key, which `Settings` refuses: whoever set it meant to guard the server.
    """
    return next((os.environ[name].split(",") for name in _KEY_VARIABLES if name in os.environ), [])
