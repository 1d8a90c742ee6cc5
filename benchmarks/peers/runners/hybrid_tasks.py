"""What only runtime-core is asked to do with a model that has recurrent layers."""

import random
import statistics
from pathlib import Path

_GREEDY = {"temperature": 0, "ignore_eos": True}
_random = random.Random(0)


def _text(length):
    return _random.choices(range(100, 40_000), k=length)


def rollback(runtime_class, job):
    """Time steps that verify three guesses, of which two are right, in turn with plain steps. Then time a chat."""
    from runtime_core.drafts.drafters.base import DraftToken  # here, since the runner also serves earlier releases
    from runtime_core.drafts.drafters.ngram import NgramDrafter

    runtime = runtime_class(job | {"settings": {"draft": "ngram"}}, context=4096)
    runtime.warm_up()
    prompt = _text(16)
    whole = prompt + runtime.llm.generate(prompt, max_tokens=23, num_assistant_tokens=0, **_GREEDY).token_ids
    NgramDrafter.guess = lambda self, sequences: {
        each: DraftToken(whole[each.length] ^ (len(each.draft) == 2), 1.0) for each in sequences
    }
    times = {0: [], 3: []}
    for guesses in [0, 3] * 3:
        runtime.runs.clear()
        result = runtime.llm.generate(prompt, max_tokens=23, num_assistant_tokens=guesses, **_GREEDY)
        assert (result.timings["draft_n"], result.timings["draft_n_accepted"]) == (7 * guesses, 14 * bool(guesses))
        times[guesses] += [end - start for start, end in runtime.runs[2:8]]  # the first has nothing to replay
    return {"plain_step": statistics.median(times[0]), "verify_step": statistics.median(times[3])} | _chat(runtime.llm)


def _chat(llm):
    """Each turn adds 128 tokens. Its prompt ends with two more, which the next prompt drops like opened thinking."""
    history, turns = [], []
    for _ in range(20):
        history += _text(128)
        turns.append(llm.generate([*history, 7, 8], max_tokens=1, num_assistant_tokens=0, **_GREEDY).timings)
    most = max(turn["prompt_n"] for turn in turns)
    return {"second_turn_ms": turns[1]["prompt_ms"], "last_turn_ms": turns[-1]["prompt_ms"], "most_computed": most}


def soak(runtime_class, job):
    """Send 1,000 requests in waves of ten, with drafts of many lengths, and note the graph cache and the memory."""
    runtime = runtime_class(job | {"settings": {"draft": "mtp"}}, context=1024)
    llm, openings, reports = runtime.llm, [_text(300) for _ in range(4)], []
    for wave in range(1, 101):
        requests = [
            llm.submit(
                _random.choice(openings)[: _random.randrange(300)] + _text(_random.randint(1, 100)),
                max_tokens=_random.randint(1, 30),
                temperature=_random.choice([0, 1]),
                num_assistant_tokens=_random.choice([None, 0, 1, 3, 7]),
            )
            for _ in range(10)
        ]
        requests[wave % 10].cancel()
        for request in requests:
            request.result()
        runtime.runs.clear()
        if wave in (10, 25, 50, 100):
            stats = llm.stats()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            reports.append({"requests": 10 * wave, "resident_bytes": 4096 * pages, "stats": stats})
    return reports
