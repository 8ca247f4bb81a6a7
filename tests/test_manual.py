"""What can be checked of the manual without running it. `tests/manual` runs its examples."""

import re
from pathlib import Path

import pytest

import jaxrobust as jrb

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def text(path):
    return path.read_text("utf-8")


def test_every_public_name_is_in_the_reference_with_a_docstring():
    listed = re.findall(r"^::: jaxrobust\.(\w+)$", text(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(listed) == sorted(jrb.__all__)
    assert [name for name in jrb.__all__ if not getattr(jrb, name).__doc__] == []


def test_the_navigation_and_the_readme_lead_to_every_page():
    names = {page.name for page in PAGES}
    assert set(re.findall(r"\w+\.md", text(ROOT / "mkdocs.yml"))) == names
    assert set(re.findall(r"docs/(\w+\.md)", text(README))) == names - {"index.md", "api.md"}


@pytest.mark.parametrize(
    "path", [README, *PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda path: path.name
)
def test_every_name_that_a_page_takes_from_the_library_exists(path):
    assert [
        name for name in re.findall(r"\bjrb\.(\w+)", text(path)) if not hasattr(jrb, name)
    ] == []
