"""The examples in the README, the manual and the docstrings run, and the links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import ratesim as rs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PACKAGES = [rs, rs.models, rs.analyses, rs.data]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def documented_modules():
    found = {m.name for p in PACKAGES for m in pkgutil.walk_packages(p.__path__, f"{p.__name__}.")}
    # Only these are imported, since others need Triton.
    texts = {name: Path(find_spec(name).origin).read_text("utf-8") for name in sorted(found)}
    return [importlib.import_module(name) for name, text in texts.items() if ">>> " in text]


@pytest.mark.filterwarnings("ignore:At 1 of 1 points, steps of dt = 1.0")  # which a page shows
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: None)
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(examples(page), start=1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)
    plt.close("all")


def test_docstring_examples_give_what_they_show():
    results = [doctest.testmod(module) for module in documented_modules()]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0


def test_links_lead_to_files():
    targets = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text("utf-8"))
    ]
    assert [target for target in targets if not target.exists()] == []
    linked = {target.resolve() for target in targets}
    assert [page for page in PAGES[1:] if page not in linked] == []


def test_the_api_reference_names_what_a_module_hides():
    hidden = [
        f"{package.__name__}.{module.name}.{module.name}"
        for package in PACKAGES
        for module in pkgutil.iter_modules(package.__path__)
        if callable(getattr(package, module.name, None))
    ]
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert hidden
    assert [name for name in hidden if f"::: {name}\n" not in page] == []
