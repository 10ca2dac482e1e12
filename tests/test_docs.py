"""Runs the `python` blocks of each page in order, in one namespace, and follows its links."""

import ast
import asyncio
import contextlib
import inspect
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import repertory as rp

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The pages whose snippets need an extra.
NEEDS = {"xla.md": ["jax"], "observing.md": ["graphviz"]}


def with_snippets():
    for page in PAGES:
        if BLOCK.search(page.read_text(encoding="utf-8")):
            marks = [pytest.mark.extra] if page.name in NEEDS else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(with_snippets()))
def test_snippets_run(page, tmp_path, monkeypatch):
    for package in NEEDS.get(page.name, ()):
        pytest.importorskip(package, reason=f"needs {package}")
    module = types.ModuleType("snippets")
    vars(module).update(np=np, rp=rp, __name__="__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    text = page.read_text(encoding="utf-8")
    with contextlib.chdir(tmp_path), asyncio.Runner() as runner:
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(outcome := eval(code, vars(module))):
                runner.run(outcome)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
