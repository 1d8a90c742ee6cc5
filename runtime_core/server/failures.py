"""Turns every error into an HTTP status and a body that the route's clients read."""

import logging
import re
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from runtime_core import ClosedError, Error, OptionError, OutOfMemory, Overloaded, PromptError, PromptTooLong

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_TYPES |= {500: "server_error", 503: "unavailable_error"}
_UNION_MEMBER = re.compile(r"\[|^(constrained-)?(str|int|float|bool)$")  # as pydantic names them in a location


class Failure(Error):
    """An error with its HTTP status. `param` names the field at fault, and `code` is for programs to test."""

    def __init__(
        self, status: int, cause: str, *, remedy: str = "", param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(cause, remedy=remedy)
        self.status = status
        self.param = param
        self.code = code
        self.headers = {"Retry-After": "1"} if status in (429, 503) else {}

    @classmethod
    def from_error(cls, error: BaseException) -> "Failure":
        """Return the failure that the client is told of. An error that is not the client's fault is logged too."""
        match error:
            case Failure():
                return error
            case RequestValidationError():
                return _from_validation(error)
            case HTTPException():
                remedy = "/openapi.json lists the routes and their methods"
                failure = cls(error.status_code, str(error.detail), remedy=remedy)
                failure.headers |= error.headers or {}
                return failure
            case PromptTooLong():
                return cls(400, error.cause, remedy=error.remedy, code="context_length_exceeded")
            case OptionError() | PromptError():
                return cls(400, error.cause, remedy=error.remedy)
            case Error():
                log.error("%s", error)
                status = 503 if isinstance(error, ClosedError | OutOfMemory | Overloaded) else 500
                return cls(status, error.cause, remedy=error.remedy)
        log.error("a request failed", exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}", remedy="see its log")

    def copy(self) -> "Failure":
        """A failure that is raised for many requests would otherwise collect the traceback of each."""
        return Failure(self.status, self.cause, remedy=self.remedy, param=self.param, code=self.code)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> JSONResponse:
        """The response to the request in `scope`. On Ollama's routes, the error is only its message."""
        body = {"error": str(self)} if is_for_ollama(scope) else self.body()
        return JSONResponse(body, self.status, self.headers)


def is_for_ollama(scope: Scope) -> bool:
    return bool(scope.get("path", "").removeprefix(scope.get("root_path", "")).startswith("/api/"))


def _from_validation(error: RequestValidationError) -> Failure:
    """Report one of pydantic's errors. For a field with several types, it is that of the type which came closest."""
    entry = max(error.errors(), key=lambda entry: (len(entry["loc"]), not entry["type"].endswith("_type")))
    path = ".".join(part for part in map(str, entry["loc"][1:]) if not _UNION_MEMBER.search(part))[:200]
    return Failure(400, f"{path or 'the body'}: {entry['msg']}", param=path or None)
