import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates from the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_generated_reference_is_current():
    pages = runpy.run_path(str(ROOT / "scripts/generate_reference.py"))["render_pages"]()
    assert {path: path.read_text() for path in pages} == pages, "run `make reference`"


def test_quickstart_python_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (source,) = re.findall(
        r"```python\n(.*?)```", Path("docs/quickstart.md").read_text(), re.DOTALL
    )
    exec(source, {})
    labels = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert (len(labels), set(labels)) == (6, {"benign", "malignant"})
