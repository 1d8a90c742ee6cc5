"""The arithmetic of the gated delta rule, as batches of float32 products. A state is [heads, key size, value size]."""

from typing import NamedTuple

import numpy as np

from runtime_core_cann.ascendcl.tensor import F32, Tensor
from runtime_core_cann.lowering.plan import KEEP_DTYPE, Plan


class Inputs(NamedTuple):
    """Each is [chunks * heads, tokens, its size], where the heads are those of all sequences."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None  # without it, a token adds `outer(k, v)` to the state, as in Mamba-2


def one_token(plan: Plan, x: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the results and the new state."""
    state = plan.mul(state, plan.apply("Exp", x.log_decay))
    update = plan.mul(plan.add(x.v, _product(plan, x.k, state), -1), x.beta) if x.beta else x.v
    state = plan.add(state, plan.mul(x.k.reshape(*x.k.transposed.shape), update))
    return _product(plan, x.q, state), state


def chunked(plan: Plan, x: Inputs, state: Tensor, real: Tensor, settled: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the results of the tokens that `real` marks, and the state after those that `settled` marks, or after all.

    A token adds `outer(k, u)` to the state, and its u depends linearly on the earlier ones of its chunk. One triangular
    system for each chunk therefore gives them all, and only the chunks follow one another.
    """
    length = x.q.shape[1]
    log_decay = plan.mul(x.log_decay, real)
    so_far = plan.apply("Cumsum", log_decay, 1, F32.code)
    from_start = plan.apply("Exp", so_far)
    causal = plan.fixed(np.tri(length))
    exponents = plan.mul(plan.add(so_far, so_far.reshape(-1, 1, length), -1), causal)  # the others could overflow
    between = plan.mul(plan.apply("Exp", exponents), causal)

    if x.beta:
        beta = plan.mul(x.beta, real)
        weighted_keys = plan.mul(x.k, beta)
        solver = _inverse(plan, plan.mul(_product(plan, weighted_keys, x.k.transposed), between))
        from_values = _product(plan, solver, plan.mul(x.v, beta))
        from_state = _product(plan, solver, plan.mul(weighted_keys, from_start))
    else:
        from_values, from_state = plan.mul(x.v, real), None
    scores = plan.mul(_product(plan, x.q, x.k.transposed), between)
    queries = plan.mul(x.q, from_start)

    heads = state.shape[0]
    running = _Carry(plan, state, log_decay, x.k)
    kept = _Carry(plan, state, plan.mul(log_decay, settled), plan.mul(x.k, settled)) if settled else running
    results = []
    for first in range(0, x.q.shape[0], heads):
        updates, own_queries, own_scores = (each.narrow(0, first, heads) for each in (from_values, queries, scores))
        if from_state:
            updates = plan.add(updates, _product(plan, from_state.narrow(0, first, heads), running.state), -1)
        results.append(plan.add(_product(plan, own_queries, running.state), _product(plan, own_scores, updates)))
        kept.advance(first, updates)
        if running is not kept and first + heads < x.q.shape[0]:
            running.advance(first, updates)
    return plan.concat(results, 0) if len(results) > 1 else results[0], kept.state


class _Carry:
    """Takes a state from the start of each chunk to its end."""

    def __init__(self, plan: Plan, state: Tensor, log_decay: Tensor, keys: Tensor) -> None:
        self.state = state
        self._plan = plan
        so_far = plan.apply("Cumsum", log_decay, 1, F32.code)
        total = so_far.narrow(1, so_far.shape[1] - 1, 1)
        self._decay = plan.apply("Exp", total)
        self._keys = plan.mul(keys, plan.apply("Exp", plan.add(total, so_far, -1)))

    def advance(self, first: int, updates: Tensor) -> None:
        plan = self._plan
        decay, keys = (each.narrow(0, first, self.state.shape[0]) for each in (self._decay, self._keys))
        self.state = plan.add(plan.mul(self.state, decay), _product(plan, keys.transposed, updates))


def _inverse(plan: Plan, matrices: Tensor) -> Tensor:
    """Invert the identity plus each matrix's part below the diagonal, in diagonal blocks that double in size.

    A power series would take as many products, but its terms outgrow float32's precision when keys repeat.
    """
    length = matrices.shape[1]

    def corners(size: int) -> Tensor:
        blocks = np.arange(length) // size
        return plan.mul(matrices, plan.fixed((blocks[:, None] == blocks + 1) & (blocks % 2 == 0)))

    inverse = plan.add(plan.fixed(np.eye(length)), corners(1), -1)
    for doubling in range(1, (length - 1).bit_length()):
        inverse = plan.add(inverse, _product(plan, _product(plan, inverse, corners(2**doubling)), inverse), -1)
    return inverse


def _product(plan: Plan, left: Tensor, right: Tensor) -> Tensor:
    result = plan.new(F32, *left.shape[:2], right.shape[2])
    plan.call("BatchMatMul", left, right, result, KEEP_DTYPE)
    return result
