"""The reply to a request that embeds or reranks texts, whichever API it follows."""

import threading
import time
from collections.abc import Callable, Sequence

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json
from runtime_core.server.service import Service
from runtime_core.server.tasks import DISCONNECTED, first_of, wait_for_disconnect

_MOST_TEXTS = 2048  # as in OpenAI's API. It bounds the size of a reply


class Progress:
    """The `progress` of `LLM.embed` and `LLM.rerank`. It counts tokens, and ends work that has been abandoned."""

    def __init__(self) -> None:
        self.texts = 0
        self.tokens = 0
        self.abandoned = threading.Event()

    def __call__(self, tokens: int) -> None:
        self.texts += 1
        self.tokens += tokens
        if self.abandoned.is_set():
            raise Failure(499, "the client has left")


def check_count(count: int, param: str) -> None:
    if count > _MOST_TEXTS:
        raise Failure(
            400, f"the request has {count} texts, and {_MOST_TEXTS} fit", remedy="send it in parts", param=param
        )


async def computed_reply(
    request: Request, service: Service, texts: Sequence[object], answer: Callable[[Progress], Json]
) -> Response:
    """Compute the reply for these texts. If the client leaves or the server stops, the work ends at the next text."""
    progress, arrival = Progress(), time.perf_counter()
    service.log_prompts(texts)

    def respond() -> Response:  # in the thread too, since writing a million numbers takes a second
        return JSONResponse(answer(progress))

    try:
        outcome = await first_of(lambda: service.compute(respond), lambda: wait_for_disconnect(request.receive))
    finally:
        progress.abandoned.set()
    if isinstance(outcome, Response):
        service.metrics.record_texts(progress.texts, progress.tokens, seconds=time.perf_counter() - arrival)
        return outcome
    failure = None if outcome is DISCONNECTED else Failure.from_error(outcome)
    service.metrics.count_unfinished(failure.status if failure else None)
    if failure:
        raise failure
    return Response(status_code=499)
