"""A model as operations: immutable, built once, and the same for any number of tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from types import MappingProxyType
from typing import TypeVar

from runtime_core.graph.ops import GELU, Add, BaseAttention, BaseExperts, Input, KVWrite, Node, RMSNorm
from runtime_core.graph.weight import Weight

LOGITS = "logits"
ARGMAX = "argmax"
CANDIDATES = "candidates"  # no node: the best of the logits, from a program that has `candidates`
ONWARD = "onward"  # the output of one part of a graph, and the input of the next

N = TypeVar("N", bound=Node)


class Graph:
    """Named `outputs`, and in `nodes` everything that they depend on, with each node after its inputs.

    `cuts` are the nodes after which it may be split across devices. Few nodes after a cut read a node before it,
    since each such value has to be sent from device to device.
    """

    def __init__(self, outputs: Mapping[str, Node], *, cuts: Sequence[Node] = ()) -> None:
        self.outputs = MappingProxyType(dict(outputs))
        self.cuts = tuple(cuts)
        self.nodes = in_order(outputs.values())
        if len({node.name for node in self.nodes}) < len(self.nodes):
            raise ValueError("node names must be unique")

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in self.nodes for weight in node.weights))

    @property
    def nbytes(self) -> int:
        """The size of all its weights, as they are stored."""
        return sum(weight.nbytes for weight in self.weights)

    def find(self, kind: type[N]) -> list[N]:
        return [node for node in self.nodes if isinstance(node, kind)]

    @cached_property
    def windows(self) -> dict[KVWrite, int]:
        """The caches that only sliding-window attention reads, each with its longest window."""
        return windows_of(self.nodes)

    @property
    def overflows_float16(self) -> bool:
        """Whether it is like Gemma 3, with GELU and with norms whose large gains feed the residual stream."""
        return bool(self.find(GELU)) and any(isinstance(node.right, RMSNorm) for node in self.find(Add))

    @cached_property
    def stages(self) -> list[tuple[Node, ...]]:
        """The nodes between cuts. A decoder's stages are its embedding, each layer, and its head.

        A layer with experts is two stages: its mixer, and then its feed-forward network.
        """
        cuts = set(self.cuts)
        ends = [index + 1 for index, node in enumerate(self.nodes) if node in cuts]
        return [self.nodes[start:stop] for start, stop in pairwise([0, *ends, len(self.nodes)])]

    @cached_property
    def expert_stages(self) -> frozenset[int]:
        """The indexes of the stages that are the second half of a layer with experts."""
        after_cuts = enumerate(self.stages[1:], start=1)
        return frozenset(index for index, stage in after_cuts if any(isinstance(node, BaseExperts) for node in stage))

    @property
    def layer_inputs(self) -> list[Node]:
        """The cuts at which a layer begins."""
        return [cut for stage, cut in enumerate(self.cuts[:-1], start=1) if stage not in self.expert_stages]

    def rewritten(self, rewrite: Callable[[Node], Node]) -> "Graph":
        """The graph with `rewrite(node)` in each node's place. It is given each node after its inputs are rewritten."""
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copies[node] = rewrite(node.with_inputs(copies))
        return Graph({name: copies[node] for name, node in self.outputs.items()}, cuts=[copies[x] for x in self.cuts])

    def part(self, stages: range) -> "Graph":
        """A graph of those stages alone. At a cut, it takes an `Input` or gives an output that is named ONWARD.

        Any other value that crosses a cut does so under a name that begins with ONWARD. A cache cannot cross, so a part
        that reads an earlier part's cache is given its keys and values, and keeps a cache of its own.
        """
        own = [node for stage in self.stages[stages.start : stages.stop] for node in stage]
        later = [node for stage in self.stages[stages.stop :] for node in stage]
        first_cut = self.cuts[stages.start - 1] if stages.start else None
        copies: dict[Node, Node] = {}
        for node in _read_from_outside(own):
            name = ONWARD if node is first_cut else f"{ONWARD}.{node.name}"
            copies[node] = Input(name=name, columns=node.width, only_selected_rows=node.selected)
        for node in in_order(own, given=list(copies)):
            copies[node] = node.with_inputs(copies)
        made_here = set(own)
        outputs = {name: node for name, node in self.outputs.items() if node in made_here}
        if later:
            last_cut = outputs[ONWARD] = self.cuts[stages.stop - 1]
            next_stage = set(self.stages[stages.stop])
            distant = _read_from_outside([node for node in later if node not in next_stage])
            crossing = [node for node in _read_from_outside(later) if node is not last_cut or node in distant]
            outputs |= {f"{ONWARD}.{node.name}": node for node in crossing if node in made_here}
        return Graph({name: copies[node] for name, node in outputs.items()})


def _read_from_outside(nodes: Sequence[Node]) -> list[Node]:
    """The other nodes whose rows these read, directly or through a cache. An `Input` is left out: every part has it."""
    inside = set(nodes)
    outside = [source for node in nodes for source in node.inputs if source not in inside]
    rows = (row for source in outside for row in (source.inputs if isinstance(source, KVWrite) else [source]))
    return [node for node in dict.fromkeys(rows) if not isinstance(node, Input)]


def windows_of(nodes: Iterable[Node]) -> dict[KVWrite, int]:
    """`Graph.windows` for any set of nodes."""
    readers = [node for node in nodes if isinstance(node, BaseAttention)]
    whole = {node.cache for node in readers if node.window is None}
    by_window = sorted((node for node in readers if node.cache not in whole), key=lambda node: node.window or 0)
    return {node.cache: node.window or 0 for node in by_window}


def in_order(outputs: Iterable[Node], given: Iterable[Node] = ()) -> tuple[Node, ...]:
    """The outputs and all that they depend on, each after its inputs. The search stops at the nodes in `given`."""
    ordered: dict[Node, None] = dict.fromkeys(given)
    left_out = len(ordered)
    pending = list(outputs)[::-1]
    while pending:  # a loop, since a deep model would pass Python's recursion limit
        missing = [node for node in pending[-1].inputs if node not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return tuple(ordered)[left_out:]
