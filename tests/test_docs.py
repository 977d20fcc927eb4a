"""The examples of the manual and of earlier manuals run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pages(root):
    return sorted([*root.glob("*.md"), *root.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def pages_with_examples():
    """Yield today's pages, and those of earlier releases whose examples have changed since."""
    seen = [[]]
    for page in [*pages(ROOT), *sorted(ROOT.glob("tests/fixtures/*/manual/*.md"))]:
        if examples(page) not in seen:
            seen.append(examples(page))
            marks = [pytest.mark.quick] if page.name == "README.md" else []
            yield pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_pages_examples_run_in_order(page, start_server, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)).replace("localhost:50051", start_server().address))

    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", pages(ROOT), ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_demo_classifies_from_stored_statistics():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/digits.py"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert float(re.search(r"after the restart: ([\d.]+)%", done.stdout)[1]) >= 95
