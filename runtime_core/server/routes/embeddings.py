"""OpenAI's embeddings, and reranking as Cohere's and Jina's clients ask for it."""

import base64
import secrets
import threading
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, Field

from runtime_core import LLM
from runtime_core.server.failures import Failure
from runtime_core.server.routes import ServiceDependency
from runtime_core.server.routes.bodies import Body, Tokens
from runtime_core.server.service import Service
from runtime_core.server.tasks import first_of

router = APIRouter()

_MOST_TEXTS = 2048  # as in OpenAI's API. It bounds the size of a reply
_Progress = Callable[[int], None]
_SOME = Field(min_length=1, fail_fast=True)


class _TextsBody(Body):
    model: str | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    # vLLM's and Cohere's way to ask for truncation
    truncate_prompt_tokens: int | None = Field(
        None, validation_alias=AliasChoices("truncate_prompt_tokens", "max_tokens_per_doc")
    )

    def truncates(self, llm: LLM) -> bool:
        length = self.truncate_prompt_tokens
        if length not in (None, -1) and (length or 0) < llm.ctx_size:
            cause = f"the request asks to cut texts at {length} tokens, and they are cut only at {llm.ctx_size}"
            raise Failure(400, cause, remedy="send truncate instead")
        return self.truncate or length is not None


class Embeddings(_TextsBody):
    input: str | Annotated[list[str], _SOME] | Annotated[Tokens, _SOME] | Annotated[list[Tokens], _SOME]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Document(Body):
    text: str


class Rerank(_TextsBody):
    query: str
    documents: Annotated[list[str | Document], _SOME]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    rank_fields: list[Literal["text"]] = Field(["text"])


@router.post("/embeddings")
async def embeddings(body: Embeddings, request: Request, service: ServiceDependency) -> Response:
    llm = service.llm
    given: Any = body.input
    texts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    check_count(len(texts), "input")

    def answer(progress: _Progress) -> dict[str, Any]:
        truncate, prompt_name = body.truncates(llm), body.prompt_name
        vectors = llm.embed(
            texts, dimensions=body.dimensions, truncate=truncate, prompt_name=prompt_name, progress=progress
        )
        if body.encoding_format == "base64":
            values = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            values = vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)]
        return {"object": "list", "data": data}

    return await reply_with_usage(request, service, answer)


@router.post("/rerank")
async def rerank(body: Rerank, request: Request, service: ServiceDependency) -> Response:
    llm = service.llm
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    check_count(len(texts), "documents")

    def answer(progress: _Progress) -> dict[str, Any]:
        logits = llm.rerank(body.query, texts, truncate=body.truncates(llm), progress=progress)
        scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()  # the sigmoid: clients expect 0 to 1
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
        ]
        return {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "results": results}

    return await reply_with_usage(request, service, answer)


def check_count(count: int, param: str) -> None:
    if count > _MOST_TEXTS:
        raise Failure(
            400, f"the request has {count} texts, and {_MOST_TEXTS} fit", remedy="send it in parts", param=param
        )


async def reply_with_usage(
    request: Request, service: Service, answer: Callable[[_Progress], dict[str, Any]]
) -> Response:
    """Compute a reply and add its usage. If the client leaves or the server stops, the work ends at the next text."""
    abandoned = threading.Event()
    counts = []

    def progress(tokens: int) -> None:
        counts.append(tokens)
        if abandoned.is_set():
            raise Failure(499, "the client has left")

    def respond() -> Response:  # in the thread too, since writing a million numbers takes a second
        reply = answer(progress) | {"model": service.settings.name}
        return JSONResponse(reply | {"usage": {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}})

    async def until_the_client_leaves() -> Response:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        return Response(status_code=499)

    try:
        outcome: Response | Exception = await first_of(lambda: service.compute(respond), until_the_client_leaves)
    finally:
        abandoned.set()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
