"""The chat page. Its style and script are inlined, since only it and /health can be fetched without an API key."""

import base64
import hashlib
from functools import cache
from importlib import resources
from string import Template

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

router = APIRouter()


@router.get("/", response_class=HTMLResponse)
async def page() -> Response:
    """A chat, beside live figures of the rate, the caches and memory."""
    html, policy = _build_page()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "Cache-Control": "no-cache"})


@cache
def _build_page() -> tuple[str, str]:
    """Return the page's HTML and its Content-Security-Policy."""
    folder = resources.files("runtime_core.server") / "page"
    html, style, script = ((folder / name).read_text("utf-8") for name in ("index.html", "style.css", "script.js"))
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; "  # the empty icon
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return Template(html).substitute(style=style, script=script), policy


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
