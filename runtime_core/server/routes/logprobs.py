"""Log-probabilities in the two forms that replies use."""

from collections.abc import Iterable
from typing import Any

from runtime_core import Tokenizer, TokenLogprobs


def as_rows(tokenizer: Tokenizer, entries: Iterable[TokenLogprobs]) -> list[dict[str, Any]]:
    """Return a row for each token, with its alternatives, as chat completions and llama-server list them."""

    def describe(token: int, logprob: float) -> dict[str, Any]:
        spelling = tokenizer.token_bytes(token, special=True)
        return {"id": token, "token": _text(spelling), "bytes": list(spelling), "logprob": max(logprob, -9999.0)}

    return [
        describe(entry.token_id, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top.items()]}
        for entry in entries
    ]


def as_columns(rows: list[dict[str, Any]], offsets: list[int]) -> dict[str, Any]:
    """Return the form of OpenAI's /v1/completions. The rows are kept under `content`, where llama-server has them."""
    return {
        "tokens": [row["token"] for row in rows],
        "token_logprobs": [row["logprob"] for row in rows],
        "top_logprobs": [{each["token"]: each["logprob"] for each in (*row["top_logprobs"], row)} for row in rows],
        "text_offset": offsets,
        "content": rows,
    }


def _text(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")  # so that parts of different characters stay different
