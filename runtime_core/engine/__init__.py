"""Requests, continuous batching, KV block tables and sampling."""

from runtime_core.engine.engine import Engine
from runtime_core.engine.generation import Generation
from runtime_core.engine.request import Chunk, Request, Result, TokenLogprobs
from runtime_core.engine.scoring import Scoring
from runtime_core.engine.worker import Worker
from runtime_core.options.generation import GenerationOptions, Options, check_options

__all__ = [
    "Chunk",
    "Engine",
    "Generation",
    "GenerationOptions",
    "Options",
    "Request",
    "Result",
    "Scoring",
    "TokenLogprobs",
    "Worker",
    "check_options",
]
