"""The docs say what the code does."""

import dataclasses
import re
from pathlib import Path

import pytest

from runtime_core.backend import Device, KVLayout
from runtime_core.backend.hooks import DeviceHooks, PluginHooks, hook_names
from runtime_core.graph import Step
from runtime_core.reference.operations import OPERATIONS

ROOT = Path(__file__).parent.parent


def test_the_tutorial_quotes_an_example_of_under_150_lines():
    files = [path.read_text() for path in ROOT.glob("examples/*/*.*") if path.suffix in (".py", ".toml")]
    tutorial = (ROOT / "docs/writing-a-backend.md").read_text().partition("## Check it")[0]
    excerpts = re.findall(r"(?s)```(?:python|toml)\n(.*?)```", tutorial)
    assert len(excerpts) > 5
    assert [excerpt for excerpt in excerpts if not any(excerpt in file for file in files)] == []
    assert max(file.count("\n") for file in files) < 150


def test_the_reference_has_every_hook():
    listed = re.findall(r"(?m)^\| `(\w+)\(", (ROOT / "docs/hooks.md").read_text().partition("## Device")[0])
    assert sorted(listed) == sorted(hook_names(PluginHooks) + hook_names(DeviceHooks))


@pytest.mark.parametrize("record", [Device, Step, KVLayout])
def test_the_reference_has_every_field(record):
    section = (ROOT / "docs/hooks.md").read_text().partition(f"## {record.__name__}\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]*)", section))
    assert [field.name for field in dataclasses.fields(record) if f"`{field.name}`" not in first_cells] == []


def test_the_reference_has_every_operation():
    section = (ROOT / "docs/hooks.md").read_text().partition("## Operations")[2]
    assert [kind for kind in OPERATIONS if f"`{kind.__name__}`" not in section] == []


def test_the_page_on_families_quotes_the_source():
    entry, test_row = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text())
    assert entry in (ROOT / "runtime_core/models/families.py").read_text()
    assert test_row in (ROOT / "tests/support/families.py").read_text()


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
    links = [
        (page.parent / path if path else page, anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8"))
    ]
    assert len(links) > 50
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors(to))] == []
