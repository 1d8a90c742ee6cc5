"""The chat page. Its style and script are inlined, since only it and /health can be fetched without an API key.

The routes under /page serve only the page of the same release, so /openapi.json leaves them out.
"""

import base64
import hashlib
import re
from functools import cache
from importlib import resources
from string import Template

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from runtime_core.server.markdown import MAX_CHARACTERS, Renderer
from runtime_core.server.routes.bodies import Body

router = APIRouter()

_STYLES = ("base.css", "layout.css", "conversation.css", "markdown.css")
_IMPORT = re.compile(r'^import (?:\{[^}]*\} from )?"\./(.+)";\n', re.MULTILINE)
_renderer = Renderer()


class Markdown(Body):
    text: str = Field(max_length=MAX_CHARACTERS)


@router.get("/", response_class=HTMLResponse)
async def page() -> Response:
    """A chat, beside live figures of the rate, the caches and memory."""
    html, policy = _build_page()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "Cache-Control": "no-cache"})


@router.post("/page/markdown", include_in_schema=False)
async def markdown(body: Markdown) -> Response:
    return Response(await _renderer.render(body.text), media_type="application/json")


@cache
def _build_page() -> tuple[str, str]:
    """Return the page's HTML and its Content-Security-Policy."""
    style = "".join(_read(f"styles/{name}") for name in _STYLES)
    script = _with_imports("main.js", set())
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; "  # the icon, and attached pictures
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return Template(_read("index.html")).substitute(style=style, script=script), policy


def _with_imports(name: str, included: set[str]) -> str:
    """Return a module, with each import replaced by the file that it names. So all files share one scope."""
    if name in included:
        return ""
    included.add(name)
    return _IMPORT.sub(lambda line: _with_imports(line[1], included), _read(f"scripts/{name}"))


def _read(path: str) -> str:
    return (resources.files("runtime_core.server") / "page" / path).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
