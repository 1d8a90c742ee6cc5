"""RoPE's settings: its frequencies with the model's scaling applied, and which of a head's values it rotates."""

import math

import numpy as np
from numpy.typing import NDArray

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.models.family import Family
from runtime_core.models.tensors import Tensors

_Table = NDArray[np.float64]
_Order = NDArray[np.intp]


class Rope:
    """The RoPE of one kind of layer, windowed or full.

    The operation `RoPE` has one form: it pairs each value in a head's first half with one in the second. Other forms
    are brought into it by reordering the rows of the query and key projections alike, which changes no score.
    """

    def __init__(
        self, given: Settings, family: Family, head_size: int, *, windowed: bool, ctx_size: int | None
    ) -> None:
        self._settings = settings = _gather(given, family, windowed)
        self._head_size = head_size
        self._is_local = windowed and family.local_rope
        self._rotated = _rotated_values(settings, family, head_size)
        self._base = settings.positive("rope_theta", float, 10_000.0)
        self._table: _Table = self._base ** -(np.arange(0, self._rotated, 2) / self._rotated)
        self._stored_table: str | None = None
        self.is_partial = self._rotated < head_size
        self.amplitude = settings.positive("rope_amplitude", float, 1.0)  # YaRN's and LongRoPE's factor on cos and sin
        self.latent_score_factor = 1.0  # YaRN's further factor on the whole score, in latent attention
        self.longest_context: int | None = None  # set if a longer one needs another table
        self.position_scaling = self._position_scaling(family)

        kind = settings.get("rope_type", str) or ("linear" if settings.get("factor", float) else "default")
        match "longrope" if settings.list_of("long_factor", float) else kind:  # Phi-3 also called it su and yarn
            case "default" | "none":
                pass
            case "linear":
                self._table /= settings.positive("factor", float)
            case "proportional":  # the slower frequencies of the whole head become zero
                self._table /= settings.positive("factor", float, 1.0)
                self._table[int(settings.positive("partial_rotary_factor", float, 1.0) * head_size // 2) :] = 0
            case "llama3":
                self._llama3()
            case "yarn":
                self._yarn()
            case "longrope":
                self._longrope(ctx_size)
            case _:
                known = "linear, proportional, llama3, yarn or longrope"
                raise unsupported(given.path, f"the RoPE scaling {kind!r:.60}", known)

    def frequencies(self, tensors: Tensors) -> NDArray[np.float32]:
        """A frequency for each pair in a head, which is 0 for the pairs that are not rotated."""
        # GGUF states the divisors of llama3, proportional and LongRoPE scaling as tensors.
        count = len(self._table)
        divisors = None if self._is_local else tensors.find("rope_freqs.weight", count)
        if self._stored_table:
            tables = {name: tensors.take(f"rope_factors_{name}.weight", count) for name in ("short", "long")}
            divisors = tables[self._stored_table]
        with np.errstate(all="ignore"):  # a zero is reported as non-finite logits
            table = (self._table / (divisors.to_float()[0] if divisors else 1)).astype(np.float32)
        table[abs(table) < 1e-25] = 0  # a divisor of 1e30 means that, and subnormal products would be slow
        return np.pad(table, (0, self._head_size // 2 - count))

    def pairs_to_halves(self, heads: int) -> _Order:
        """The row order that turns RoPE on adjacent pairs, as in many GGUF files, into transformers' RoPE on halves."""
        rotated, plain = np.split(np.arange(self._head_size), [self._rotated])
        return self._for_each_head(heads, [rotated[0::2], rotated[1::2], plain])

    def partial_to_whole(self, heads: int) -> _Order:
        """The row order that puts the partners in a partly rotated head half a head apart, as `frequencies` needs."""
        rotated, plain = (part.reshape(2, -1) for part in np.split(np.arange(self._head_size), [self._rotated]))
        return self._for_each_head(heads, [rotated[0], plain[0], rotated[1], plain[1]])

    def is_rotated(self, heads: int) -> NDArray[np.bool_]:
        """For each value in the order of `partial_to_whole`, whether it is rotated."""
        return self.partial_to_whole(heads) % self._head_size < self._rotated

    def _for_each_head(self, heads: int, runs: list[_Order]) -> _Order:
        return np.add.outer(np.arange(heads) * self._head_size, np.concatenate(runs)).reshape(-1)

    def _position_scaling(self, family: Family) -> tuple[float, int] | None:
        """The `beta` and `interval` by which queries grow with their position, if they do."""
        if not self._settings.get("llama_4_scaling_beta", float):
            return None
        if not family.scales_queries_by_position:
            raise unsupported(self._settings.path, "attention scaled by position", "plain attention")
        return self._settings.positive("llama_4_scaling_beta", float), self._original

    @property
    def _trained(self) -> int:
        return self._settings.positive("max_position_embeddings", int, 2048)

    @property
    def _original(self) -> int:
        return self._settings.positive("original_max_position_embeddings", int, self._trained)

    @property
    def _factor(self) -> float:
        return self._settings.positive("factor", float, self._trained / self._original)

    def _stretch(self, kept: _Table) -> None:
        """Divide the frequencies by the scaling factor, except for the share `kept` of each."""
        self._table *= kept + (1 - kept) / self._factor

    def _llama3(self) -> None:
        bounds = [self._settings.positive(f"{end}_freq_factor", float) for end in ("low", "high")]
        self._stretch(np.interp(self._table * self._original / (2 * np.pi), bounds, [0, 1]))

    def _yarn(self) -> None:
        settings = self._settings
        count = len(self._table)
        if self._base <= 1:
            raise settings.wrong("rope_theta", "above 1")

        def index_of(turns: float) -> float:
            """The index of the frequency that makes so many turns within the original context."""
            return count * math.log(self._original / (2 * math.pi * turns), self._base)

        def growth(rate: float) -> float:
            return 1 + 0.1 * rate * math.log(max(1, self._factor))

        fast = index_of(settings.positive("beta_fast", float, 32.0))
        slow = index_of(settings.positive("beta_slow", float, 1.0))
        if settings.get("truncate", bool) is not False:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * count - 1)
        self._stretch(1 - np.clip((np.arange(count) - fast) / (slow - fast or 0.001), 0, 1))
        rates = [settings.positive(name, float) for name in ("mscale", "mscale_all_dim") if settings.get(name, float)]
        implied = growth(rates[0]) / growth(rates[1]) if len(rates) == 2 else growth(1)
        self.amplitude *= settings.positive("attention_factor", float, implied)
        self.latent_score_factor = growth(settings.get("mscale_all_dim", float) or 0) ** 2

    def _longrope(self, ctx_size: int | None) -> None:
        """Choose the short or the long table once, as llama.cpp does, since cached keys cannot change tables."""
        settings = self._settings
        used = "long" if (ctx_size or 0) > self._original else "short"
        self.longest_context = self._original if used == "short" else None
        implied = math.sqrt(1 + math.log(max(1, self._factor), max(2, self._original)))
        self.amplitude *= settings.positive("attention_factor", float, implied)
        if not settings.list_of("long_factor", float):
            self._stored_table = used
            return
        divisors = settings.list_of(f"{used}_factor", float)
        if len(divisors) != len(self._table) or not all(0 < divisor < 1e30 for divisor in divisors):
            raise settings.wrong(f"{used}_factor", f"{len(self._table)} positive numbers")
        self._table /= divisors


def _rotated_values(settings: Settings, family: Family, head_size: int) -> int:
    """How many of a head's first values are rotated."""
    if settings.get("rope_type", str) == "proportional":
        return head_size
    key = "rotary_dim" if settings.get("rotary_dim", int) else "partial_rotary_factor"
    rotated = settings.get("rotary_dim", int) or int(head_size * settings.positive("partial_rotary_factor", float, 1.0))
    if rotated != head_size and not family.partial_rope:
        raise unsupported(settings.path, f"RoPE on {rotated} of a head's {head_size} values", "RoPE on whole heads")
    if rotated % 2 or not 0 < rotated <= head_size:
        raise settings.wrong(key, f"such that an even number of a head's {head_size} values are rotated")
    return rotated


def _gather(settings: Settings, family: Family, windowed: bool) -> Settings:
    """Flatten RoPE's settings, which transformers keeps at the top level, in `rope_scaling` or in `rope_parameters`."""
    nested = settings.get("rope_scaling", dict) or settings.get("rope_parameters", dict) or {}
    if nested.keys() & {"sliding_attention", "full_attention"}:
        nested = Settings(settings.path, nested).require("sliding_attention" if windowed else "full_attention", dict)
    elif windowed and family.local_rope:
        nested = {}
    if windowed and family.local_rope:
        base = settings.positive("rope_local_base_freq", float, 10_000.0)
        settings = settings.with_values({"rope_theta": base, "rope_type": "default"})
    original = settings.get("original_max_position_embeddings", int)  # Phi-3's, which wins
    gathered = ({"rope_type": nested["type"]} if "type" in nested else {}) | nested
    return settings.with_values(gathered | ({"original_max_position_embeddings": original} if original else {}))
