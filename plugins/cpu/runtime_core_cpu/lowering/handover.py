"""Lets a product write its results straight into the next one's prepared input, so that they never exist as floats."""

from collections import Counter
from typing import Any

from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Place
from runtime_core_cpu.settings import FLOATS_IN_A_BLOCK


def hand_over(build: Builder) -> None:
    """Drop each PREPARE that only rounds a plain product's results to BF16, if nothing else reads those."""
    operations = [op for stage in build.stages for op in stage]
    uses = Counter(value for op in operations for value in op.values() if isinstance(value, Place))
    uses.update(build.graph.outputs.values())
    products = {op["out"]: op for op in operations if op["kind"] == structs.PRODUCT and _is_plain(op)}
    for stage in build.stages:
        if stage and _only_rounds(stage[0], build) and stage[0]["x"] in products and uses[stage[0]["x"]] == 2:
            prepare = stage.pop(0)
            products[prepare["x"]].update(out=prepare["out"], prepares=True)


def _is_plain(op: dict[str, Any]) -> bool:
    return not any(op.get(field) for field in ("y", "gate", "heads", "bands"))


def _only_rounds(op: dict[str, Any], build: Builder) -> bool:
    if op["kind"] != structs.PREPARE or not _is_plain(op):
        return False
    return build.settings.takes_bf16(op["matrix"]) and op["width"] % FLOATS_IN_A_BLOCK == 0
