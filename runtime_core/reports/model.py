"""Describes a model from its headers, and judges whether it fits in memory."""

from typing import Any

from runtime_core.backend import DeviceOptions, KVLayout, Limits, host_device
from runtime_core.backend.discovery import Plugin
from runtime_core.drafts.detection import strategy_of, strategy_of_export
from runtime_core.drafts.heads import HEADS, head_config
from runtime_core.errors import ModelError, OutOfMemory, UnsupportedError, format_bytes
from runtime_core.formats import ModelSource, open_checkpoint
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint
from runtime_core.graph import Graph, ops
from runtime_core.models import Model, describe_weights
from runtime_core.options import checks
from runtime_core.options.defaults import MAX_SEQUENCES, MAX_STEP_TOKENS
from runtime_core.scheduler.budget import MemoryBudget, scratch_bytes
from runtime_core.scheduler.choice import Placement, candidates_by_layer
from runtime_core.scheduler.opened import OpenedDevices
from runtime_core.scheduler.placement import USUAL_CONTEXT, plan_placement
from runtime_core.text.gguf_pipeline import refuse_unknown
from runtime_core.tracing.timeline import Timeline

_LIMITS = Limits(tokens=MAX_STEP_TOKENS, sequences=MAX_SEQUENCES)
_MOST_COPIES = 2.5  # a backend may widen the weights, and keep them beside its library's own
_USUAL_KV = KVLayout(block_size=1, value_bytes=2)  # for estimates that no device is asked about


def inspect(
    model: ModelSource, *, device: str | None = None, ctx_size: int | None = None, quantize: str | None = None
) -> dict[str, Any]:
    """A model's architecture, types and memory needs, and whether it fits, from its headers alone. Ready for JSON.

    With no device it judges by the host's free memory, and imports plugins only for a format that the core cannot read.
    `fits` is None if the backend decides.
    """
    if ctx_size is not None:
        checks.integer("ctx_size", ctx_size, least=1)
    exported_as = strategy_of_export(model)
    try:
        checkpoint = open_checkpoint(model)
    except ModelError as error:
        if exported_as is None:
            raise
        return {"path": str(model), "format": "openvino", "draft_strategy": exported_as} | _cannot_run(error)
    report: dict[str, Any] = {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "architecture": checkpoint.architecture,
        **describe_weights(checkpoint),
        "draft_strategy": strategy_of(checkpoint),
    }
    try:
        if report["draft_strategy"] in HEADS:  # whether it fits is up to its target
            return report | head_config(checkpoint).describe() | {"supported": True, "problem": None, "fits": None}
        config = Model(checkpoint, ctx_size=ctx_size, quantize=quantize)
        graph = config.graph(checkpoint)
        if isinstance(checkpoint, GGUFCheckpoint):
            refuse_unknown(checkpoint.vocabulary())
    except UnsupportedError as error:
        return report | _cannot_run(error)
    weight_bytes = sum(weight.nbytes for weight in graph.weights)
    return report | {
        **config.describe(),
        "kv_bytes_per_token": _kv_bytes_per_token(graph),
        "full_context_bytes": weight_bytes + _kv_bytes_per_token(graph, config.context) * config.context,
        **_fit(graph, config, device, ctx_size or min(config.context, USUAL_CONTEXT)),
        "supported": True,
        "problem": None,
    }


def _cannot_run(error: ModelError) -> dict[str, Any]:
    return {"supported": False, "problem": str(error), "fits": None}


def _kv_bytes_per_token(graph: Graph, context: int = 1) -> int:
    """Estimate a token's KV in 16 bits, on average over a context. A windowed cache holds its window and a step."""
    total = 0
    for node in graph.nodes:
        window = graph.windows.get(node) if isinstance(node, ops.KVWrite) else None
        tokens = min(context, window + _LIMITS.tokens) if window else context
        total += tokens * _USUAL_KV.token_bytes(node)
    return -(-total // context)


def _fit(graph: Graph, model: Model, device: str | None, context: int) -> dict[str, Any]:
    """Judge whether the model fits with KV for this context, on the device or else on the host."""
    longest = max(context, model.context)
    if device is None:
        where, tokens = _room_on_host(graph, context, _MOST_COPIES)
    else:
        where, tokens = _room_on(device, graph, model, context, at_most=longest)
    fits: bool | None = tokens >= context
    if device is None and not fits:
        where, tokens = _room_on_host(graph, context, 1)
        if tokens >= context:
            fits = None
            where = f"{where}, where it fits only if the backend copies little; ask with --device auto"
    return {"fits": fits, "judged_on": where, "judged_at_context": context, "largest_context": min(tokens, longest)}


def _room_on_host(graph: Graph, context: int, copies: float) -> tuple[str, int]:
    """Describe the host, and count the tokens of KV that fit beside so many copies of the weights."""
    host = Placement(Plugin(name="host", distribution=""), host_device(priority=0))
    budget = MemoryBudget()
    budget.charge(host, int(copies * sum(weight.nbytes for weight in graph.weights)))
    budget.charge(host, scratch_bytes(graph, _LIMITS))
    tokens = max(0, budget.spare(host)) // max(1, _kv_bytes_per_token(graph, context))
    return f"the host, with {format_bytes(host.device.free_bytes)} free", tokens


def _room_on(device: str, graph: Graph, model: Model, context: int, *, at_most: int) -> tuple[str, int]:
    """Describe the placement that loading would choose, and count the tokens of KV that fit there."""
    opened = OpenedDevices(DeviceOptions(threads=1), Timeline())
    candidates = candidates_by_layer(device, model.layers)
    try:
        plan = plan_placement(graph, candidates, opened.open, limits=_LIMITS, context=context)
    except OutOfMemory as error:
        return str(error), 0
    finally:
        opened.close()
    return str(plan), plan.longest_context(at_most)
