"""Lowers the two operations that read one large matrix: `Embed` and `Linear`."""

from runtime_core.graph import Weight, ops
from runtime_core_cann.ascendcl.tensor import F16, F32, INT32, Tensor
from runtime_core_cann.lowering import weights
from runtime_core_cann.lowering.plan import KEEP_DTYPE, Plan
from runtime_core_cann.lowering.weights import CODE_TYPES, GROUP_SIZE, LARGEST_SIDE

_PIECE_ROWS = 65_280  # the largest multiple of 256 that a quantised product takes


def embed(node: ops.Embed, plan: Plan) -> Tensor:
    tokens = plan.feed("tokens", lambda padded: padded.spread(padded.step.tokens), INT32, plan.layout.tokens)
    if not node.table.type.bits:
        # BF16 would round a table of F16, which is worth it only to share the head's memory.
        stays_f16 = node.table.type.name == "F16" and node.table not in plan.target.multiplied
        return plan.take(weights.dense(node.table, F16 if stays_f16 else plan.half), tokens)
    codes, scales, *offsets = (plan.take(table, tokens) for table in weights.unpacked(node.table))
    values = plan.mul(plan.cast(codes, F32), scales)
    return (plan.add(values, offsets[0]) if offsets else values).reshape(*plan.shape_of(node))


def linear(node: ops.Linear, plan: Plan, x: Tensor) -> Tensor:
    x = plan.cast(x, plan.half)
    weight = node.weight
    if weight.type.name in CODE_TYPES and GROUP_SIZE < weight.columns <= LARGEST_SIDE:
        pieces = (range(weight.rows)[first : first + _PIECE_ROWS] for first in range(0, weight.rows, _PIECE_ROWS))
        parts = [_quantised_product(plan, x, weight, rows) for rows in pieces]
        product = plan.concat(parts, 1) if len(parts) > 1 else plan.cast(parts[0], plan.half)
    else:
        product = plan.new(plan.half, *plan.shape_of(node))
        plan.call("Matmul", x, weights.dense(weight, plan.half).transposed, product, KEEP_DTYPE)
    return product if node.bias is None else plan.add(product, weights.dense(node.bias, plan.half))


def _quantised_product(plan: Plan, x: Tensor, weight: Weight, rows: range) -> Tensor:
    codes, scales = (each.reshape(*each.shape[1:]) for each in weights.quantised((weight,), rows, plan.half))
    product = plan.new(plan.half, x.shape[0], codes.shape[1])
    plan.call("WeightQuantBatchMatmulV2", x, codes, scales, None, None, None, None, GROUP_SIZE, product)
    return product.narrow(1, 0, len(rows))
