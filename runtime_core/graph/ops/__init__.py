"""The operations. Each node yields a float32 matrix of [rows, width], with a row for each token of the step.

The NumPy backend defines what each computes. New behaviour gets a new class, never a new field: an older plugin would
ignore the field and return wrong numbers, but it refuses a class that it does not know. A new class should implement
`decompose`, so that those plugins can still run it.
"""

from runtime_core.graph.ops.attention import (
    Attention,
    BaseAttention,
    KVWrite,
    LatentAttention,
    RoPE,
    Rotary,
    SinkAttention,
    SpanAttention,
)
from runtime_core.graph.ops.elementwise import (
    GELU,
    Add,
    AddColumns,
    Clamp,
    ErfGELU,
    Multiply,
    ReLU,
    Scale,
    ScaleByPosition,
    ScaleColumns,
    Sigmoid,
    SiLU,
    Softcap,
)
from runtime_core.graph.ops.experts import (
    BaseExperts,
    ClampedExperts,
    Experts,
    SigmoidRouter,
    SoftmaxRouter,
    SquaredReLUExperts,
)
from runtime_core.graph.ops.node import Node
from runtime_core.graph.ops.recurrent import CausalConv, GatedDelta, Mamba2, Recurrent
from runtime_core.graph.ops.rows import (
    Argmax,
    Concat,
    GatherColumns,
    LayerNorm,
    Linear,
    LoRA,
    PreviousRow,
    RMSNorm,
    SelectRows,
)
from runtime_core.graph.ops.sources import Embed, Input, Opaque, RowsByPosition

__all__ = [
    "GELU",
    "Add",
    "AddColumns",
    "Argmax",
    "Attention",
    "BaseAttention",
    "BaseExperts",
    "CausalConv",
    "Clamp",
    "ClampedExperts",
    "Concat",
    "Embed",
    "ErfGELU",
    "Experts",
    "GatedDelta",
    "GatherColumns",
    "Input",
    "KVWrite",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "LoRA",
    "Mamba2",
    "Multiply",
    "Node",
    "Opaque",
    "PreviousRow",
    "RMSNorm",
    "ReLU",
    "Recurrent",
    "RoPE",
    "Rotary",
    "RowsByPosition",
    "Scale",
    "ScaleByPosition",
    "ScaleColumns",
    "SelectRows",
    "SiLU",
    "Sigmoid",
    "SigmoidRouter",
    "SinkAttention",
    "Softcap",
    "SoftmaxRouter",
    "SpanAttention",
    "SquaredReLUExperts",
]
