"""Writes figures into the docs, between a pair of named markers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(page: str, name: str, text: str) -> None:
    path = DOCS / page
    start = f"<!-- {name} -->"
    end = f"<!-- /{name} -->"
    content, found = re.subn(f"(?s){start}.*{end}", lambda _: f"{start}\n{text}\n{end}", path.read_text("utf-8"))
    if not found:
        raise SystemExit(f"{path} lacks the markers {start} and {end}")
    path.write_text(content, "utf-8")
    print(text, end="\n\n")


def publish_row(page: str, name: str, row: Sequence[str]) -> None:
    """Put a row first in the table between the markers, in place of any that has the same first cell."""
    text = (DOCS / page).read_text("utf-8")
    header, rule, *rows = text.partition(f"<!-- {name} -->\n")[2].partition(f"\n<!-- /{name} -->")[0].splitlines()
    others = [line for line in rows if not line.startswith(f"| {row[0]} |")]
    publish(page, name, "\n".join([header, rule, f"| {' | '.join(row)} |", *others]))
