"""The examples of the manual and of earlier manuals run, and its links lead somewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bnserve

ROOT = Path(__file__).parents[1]
ONE_RANK = '("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)'
"""The arguments of a process group that needs no torchrun."""


def pages(root):
    return sorted([*root.glob("*.md"), *root.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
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
def test_a_pages_examples_run_in_order(page, start_server, tmp_path, monkeypatch):
    text = "\n".join(examples(page)).replace("localhost:50051", start_server().address)
    script = tmp_path / "examples.py"
    script.write_text(text.replace('("gloo")', ONE_RANK))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", pages(ROOT), ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_only_the_example_that_needs_a_gpu_is_marked_as_not_run():
    assert {page.name for page in pages(ROOT) if "```py\n" in page.read_text()} <= {"cuda.md"}


def reasons_in(node):
    """Return the error reasons that a node of the syntax tree spells out."""
    match node:
        case ast.Assign([ast.Name(name)], ast.Constant(text)) if name in ("reason", "SILENT", text):
            return [text] if str(text).isupper() else []
        case ast.Call(ast.Name(name), [_, reason]) if name in bnserve.__all__:
            return re.findall(r"'([A-Z_]+)'", ast.unparse(reason))
        case ast.Call(
            ast.Name("exceeded") | ast.Attribute(_, "exceeded"), [_, ast.Constant(option), _]
        ):
            return [option.upper()]
    return []


def test_the_manual_lists_exactly_the_reasons_that_errors_have():
    files = ROOT.glob("*/bnserve*/**/*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    raised = {reason for node in nodes for reason in reasons_in(node)}
    raised |= {"MAX_SESSIONS", "MAX_SNAPSHOTS", "MAX_STORED_BYTES"}  # The store builds these names.

    listed = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs/errors.md").read_text()))

    assert listed - {"ABORTED"} == raised


def test_the_demo_classifies_from_stored_statistics():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/digits.py"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert float(re.search(r"after the restart: ([\d.]+)%", done.stdout)[1]) >= 95
