"""Describes a model from its headers, and judges whether it fits in memory."""

from typing import Any, NamedTuple

from runtime_core.backend import DeviceOptions, KVLayout, Limits, host_device
from runtime_core.backend.discovery import Plugin
from runtime_core.drafts.detection import is_only_an_mtp_head, strategy_of, strategy_of_export
from runtime_core.drafts.heads import HEADS, head_config
from runtime_core.embeddings import PoolingModel
from runtime_core.errors import ModelError, OptionError, OutOfMemory, UnsupportedError, format_bytes
from runtime_core.formats import Checkpoint, ModelSource, open_checkpoint
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint
from runtime_core.formats.other_tools.ollama import OllamaGGUF
from runtime_core.formats.tasks import task_of
from runtime_core.graph import Graph, Weight, ops
from runtime_core.models import Model, describe_active_weights, describe_weights
from runtime_core.options import checks
from runtime_core.options.defaults import MAX_SEQUENCES, MAX_STEP_TOKENS
from runtime_core.scheduler.budget import MemoryBudget, scratch_bytes, step_tokens
from runtime_core.scheduler.choice import Candidates, Placement, candidates_by_layer, candidates_for_experts
from runtime_core.scheduler.kv_groups import SLOTS_PER_SEQUENCE
from runtime_core.scheduler.opened import OpenedDevices
from runtime_core.scheduler.placement import USUAL_CONTEXT, plan_placement
from runtime_core.text.gguf_pipeline import refuse_unknown
from runtime_core.tracing.timeline import Timeline
from runtime_core.vision import Vision

_MOST_COPIES = 2.5  # a backend may widen the weights, and keep them beside its library's own
_USUAL_KV = KVLayout(block_size=1, value_bytes=2)  # for estimates that no device is asked about


def inspect(
    model: ModelSource,
    *,
    device: str | None = None,
    ctx_size: int | None = None,
    quantize: str | None = None,
    cpu_moe: bool | int = False,
    kv_type: str | None = None,
) -> dict[str, Any]:
    """A model's architecture, types and memory needs, and whether it fits, from its headers alone. Ready for JSON.

    With no device it judges by the host's free memory, and imports plugins only for a format that the core cannot read.
    `fits` is None if the backend decides. `runs_from_disk` is true if a model that does not fit can still run, slowly,
    by reading its experts from the file as it needs them.
    """
    if ctx_size is not None:
        checks.integer("ctx_size", ctx_size, least=1)
    if cpu_moe and device is None:
        raise OptionError("cpu_moe needs a device for the rest of the model", remedy="name one with device (--device)")
    if (kv_type := checks.kv_type(kv_type, {})) and device is None:
        raise OptionError("kv_type needs a device that stores KV so", remedy="name one with device (--device)")
    exported_as = strategy_of_export(model)
    try:
        checkpoint = open_checkpoint(model)
    except ModelError as error:
        if exported_as is None:
            raise
        return {"path": str(model), "format": "openvino", "draft_strategy": exported_as} | _cannot_run(error)
    return inspect_checkpoint(
        checkpoint, device=device, ctx_size=ctx_size, quantize=quantize, cpu_moe=cpu_moe, kv_type=kv_type
    )


def inspect_checkpoint(
    checkpoint: Checkpoint,
    *,
    device: str | None = None,
    ctx_size: int | None = None,
    quantize: str | None = None,
    cpu_moe: bool | int = False,
    kv_type: str | None = None,
) -> dict[str, Any]:
    report: dict[str, Any] = {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "architecture": checkpoint.architecture,
        **describe_weights(checkpoint),
        "draft_strategy": strategy_of(checkpoint),
    }
    if isinstance(checkpoint, OllamaGGUF) and (not_applied := checkpoint.not_applied()):
        report["not_applied"] = ", ".join(not_applied)
    try:
        if report["draft_strategy"] in HEADS:  # whether it fits is up to its target
            return report | head_config(checkpoint).describe() | {"supported": True, "problem": None, "fits": None}
        if is_only_an_mtp_head(checkpoint):
            return report | Model(checkpoint).describe() | {"supported": True, "problem": None, "fits": None}
        kind = Model if task_of(checkpoint) == "generate" else PoolingModel
        config = kind(checkpoint, ctx_size=ctx_size, quantize=quantize)
        graph = config.graph(checkpoint)
        if isinstance(checkpoint, GGUFCheckpoint):
            refuse_unknown(checkpoint.vocabulary())
    except UnsupportedError as error:
        return report | _cannot_run(error)
    slot_bytes = _slot_bytes(graph)
    return report | {
        **describe_active_weights(graph),
        **config.describe(),
        **({"sees_images": True} if kind is Model and _sees_images(checkpoint, graph) else {}),
        "kv_bytes_per_token": _kv_bytes_per_token(graph),
        **({"state_bytes_per_slot": slot_bytes} if slot_bytes else {}),
        "full_context_bytes": graph.nbytes
        + _state_bytes(graph)
        + _kv_bytes_per_token(graph, config.context) * config.context,
        **_fit(graph, config, device, cpu_moe, kv_type, ctx_size or min(config.context, USUAL_CONTEXT)),
        "supported": True,
        "problem": None,
    }


def _cannot_run(error: ModelError) -> dict[str, Any]:
    return {"supported": False, "problem": str(error), "fits": None}


def _sees_images(checkpoint: Checkpoint, graph: Graph) -> bool:
    """Whether loading would find a tower. On the hub that search may download one, so it waits for the weights."""
    vision = Vision(checkpoint, None if checkpoint.is_downloaded else False, None)
    vision.graphs(graph)
    return vision.sees


def _kv_bytes_per_token(graph: Graph, context: int = 1) -> int:
    """Estimate a token's KV in 16 bits, on average over a context. A windowed cache holds its window and a step."""
    total = 0
    for node in graph.nodes:
        window = graph.windows.get(node) if isinstance(node, ops.KVWrite) else None
        tokens = min(context, window + MAX_STEP_TOKENS) if window else context
        total += tokens * _USUAL_KV.token_bytes(node)
    return -(-total // context)


def _slot_bytes(graph: Graph) -> int:
    return sum(4 * node.state_floats(0) for node in graph.find(ops.Recurrent))


def _state_bytes(graph: Graph) -> int:
    """The recurrent state that running one sequence needs, slot 0 included."""
    return (1 + SLOTS_PER_SEQUENCE) * _slot_bytes(graph)


class _Room(NamedTuple):
    where: str
    tokens: int  # of KV that fit
    experts_fit: bool = True  # whether memory also holds the experts that are read from their file


def _fit(
    graph: Graph,
    model: Model | PoolingModel,
    device: str | None,
    cpu_moe: bool | int,
    kv_type: str | None,
    context: int,
) -> dict[str, Any]:
    """Judge whether the model fits with KV for this context, on the device or else on the host."""
    longest = max(context, model.context)
    if device is None:
        room = _room_on_host(graph, context, _MOST_COPIES)
    else:
        room = _room_on(device, cpu_moe, kv_type, graph, model, context, at_most=longest)
    fits: bool | None = room.tokens >= context and room.experts_fit
    if device is None and not fits:
        room = _room_on_host(graph, context, 1)
        if room.tokens >= context and room.experts_fit:
            fits = None
            advice = "where it fits only if the backend copies little; ask with --device auto"
            room = room._replace(where=f"{room.where}, {advice}")
    return {
        "fits": fits,
        **({"runs_from_disk": room.tokens >= context and not room.experts_fit} if model.expert_layers else {}),
        "judged_on": room.where,
        "judged_at_context": context,
        "largest_context": min(room.tokens, longest),
    }


def _room_on_host(graph: Graph, context: int, copies: float) -> _Room:
    """Count the tokens of KV that fit beside so many copies of the weights, but one of experts that can be mapped."""
    host = Placement(Plugin(name="host", distribution=""), host_device(priority=0))
    nodes = [node for node in graph.find(ops.BaseExperts) if all(type(weight) is Weight for weight in node.weights)]
    mapped = sum(weight.nbytes for node in nodes for weight in node.weights)
    budget = MemoryBudget()
    budget.charge(host, int(copies * (graph.nbytes - mapped)))
    budget.charge(host, scratch_bytes(graph.nodes, _limits(graph, [(1, [host])])))
    budget.charge(host, _state_bytes(graph))
    spare = max(0, budget.spare(host))
    token_bytes = max(1, _kv_bytes_per_token(graph, context))
    where = f"the host, with {format_bytes(host.device.free_bytes)} free"
    experts_fit = mapped <= max(0, spare - context * token_bytes)
    return _Room(where, (spare - mapped * experts_fit) // token_bytes, experts_fit)


def _room_on(
    device: str,
    cpu_moe: bool | int,
    kv_type: str | None,
    graph: Graph,
    model: Model | PoolingModel,
    context: int,
    *,
    at_most: int,
) -> _Room:
    """Describe the placement that loading would choose, and count the tokens of KV that fit there."""
    opened = OpenedDevices(DeviceOptions(threads=1, model_bytes=graph.nbytes, kv_type=kv_type), Timeline())
    candidates = candidates_by_layer(device, model.layers)
    experts = candidates_for_experts(cpu_moe, candidates, expert_layers=model.expert_layers)
    limits = _limits(graph, candidates)
    try:
        plan = plan_placement(graph, candidates, opened.open, limits=limits, context=context, experts=experts)
    except OutOfMemory as error:
        return _Room(str(error), 0)
    finally:
        opened.close()
    plan.check_kv_type(kv_type)
    return _Room(str(plan), plan.longest_context(at_most), experts_fit=not plan.shortfall)


def _limits(graph: Graph, candidates: Candidates) -> Limits:
    return Limits(tokens=step_tokens(MAX_STEP_TOKENS, graph, candidates), sequences=MAX_SEQUENCES)
