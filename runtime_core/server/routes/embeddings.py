"""OpenAI's embeddings, and reranking as Cohere's and Jina's clients ask for it."""

import base64
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json
from runtime_core.server.routes import ServiceDependency
from runtime_core.server.routes.bodies import Body, Tokens
from runtime_core.server.routes.texts import Progress, check_count, computed_reply
from runtime_core.server.service import Service

router = APIRouter()

_SOME = Field(min_length=1, fail_fast=True)
# Other servers' fields that would change the result: the values that do not, and what to send instead.
_UNSUPPORTED: Mapping[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(["normalize", "normalized", "add_special_tokens", "use_activation"], ((True,), "")),
    **dict.fromkeys(["late_chunking", "return_multivector", "raw_scores"], ((False,), "")),
    **dict.fromkeys(["task", "instruction"], (("",), "prompt_name, or put the instruction before the text")),
    "embd_normalize": ((2,), ""),
    "embedding_type": (("float",), "encoding_format"),
    "embed_dtype": (("float32",), ""),
    "output_dtype": (("float",), ""),
    "output_dimension": ((), "dimensions"),
}


class _TextsBody(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    # vLLM's and Cohere's way to ask for truncation
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("truncate_prompt_tokens", "max_tokens_per_doc")
    )

    def refuse_unsupported(self) -> None:
        for name, (neutral_values, instead) in _UNSUPPORTED.items():
            if name in (given := self.model_extra or {}) and given[name] not in neutral_values:
                remedy = f"send {instead}" if instead else "leave it out"
                raise Failure(400, f"{name} is not supported", remedy=remedy, param=name, code="unsupported_parameter")

    def truncates(self, service: Service, texts: Sequence[str | list[int]], *, add_special: bool) -> bool:
        """Texts are cut only at the context, so a shorter length is refused if a text would have to be cut to it."""
        length, ctx_size = self.truncate_prompt_tokens, service.llm.ctx_size
        if length is not None and -1 < length < ctx_size:
            for index, text in enumerate(texts):
                what = f"text {index}"
                ids = service.tokenize(text, what=what, add_special=add_special) if isinstance(text, str) else text
                if len(ids) > length:
                    cause = f"the request asks to cut {what} at {length} tokens, and texts are cut only at {ctx_size}"
                    raise Failure(400, cause, remedy="send truncate instead")
        return self.truncate or length is not None


class Embeddings(_TextsBody):
    input: str | Annotated[list[str], _SOME] | Annotated[Tokens, _SOME] | Annotated[list[Tokens], _SOME]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Document(Body):
    model_config = ConfigDict(extra="allow")  # other fields only come back, with `return_documents`

    text: str


class Rerank(_TextsBody):
    query: str
    documents: Annotated[list[str | Document], _SOME]
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False
    rank_fields: list[Literal["text"]] = Field(["text"])


@router.post("/embeddings")
async def embeddings(body: Embeddings, request: Request, service: ServiceDependency) -> Response:
    body.refuse_unsupported()
    llm = service.llm
    given: Any = body.input
    texts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    check_count(len(texts), "input")

    def answer(progress: Progress) -> Json:
        truncate, prompt_name = body.truncates(service, texts, add_special=True), body.prompt_name
        vectors = llm.embed(
            texts, dimensions=body.dimensions, truncate=truncate, prompt_name=prompt_name, progress=progress
        )
        if body.encoding_format == "base64":
            values = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            values = vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)]
        return {"object": "list", "data": data, **_usage(service, progress)}

    return await computed_reply(request, service, texts, answer)


@router.post("/rerank")
async def rerank(body: Rerank, request: Request, service: ServiceDependency) -> Response:
    body.refuse_unsupported()
    llm = service.llm
    check_count(len(body.documents), "documents")
    documents = [Document(text=each) if isinstance(each, str) else each for each in body.documents]
    texts = [document.text for document in documents]

    def answer(progress: Progress) -> Json:
        truncate = body.truncates(service, texts, add_special=False)
        logits = llm.rerank(body.query, texts, truncate=truncate, progress=progress)
        scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()  # the sigmoid: clients expect 0 to 1
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": documents[index].model_dump()} if body.return_documents else {})
            for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
        ]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "object": "list",
            "results": results,
            **_usage(service, progress),
        }

    return await computed_reply(request, service, [body.query, *texts], answer)


def _usage(service: Service, progress: Progress) -> Json:
    usage = {"prompt_tokens": progress.tokens, "total_tokens": progress.tokens}
    return {"model": service.settings.name, "usage": usage}
