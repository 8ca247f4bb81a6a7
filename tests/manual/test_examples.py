"""The manual, the README, the demo and the notebooks run as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")
PAGES = [
    page for page in sorted((ROOT / "docs").glob("*.md")) if BLOCK.search(page.read_text("utf-8"))
]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
# The benchmark notebook always runs, as the only test of `benchmarks.accelerator`.
SLOW = {path.stem for path in NOTEBOOKS} - {"benchmark", "primitives"}
# The longest pages.
SLOW |= {"adaptive", "migrating", "minimum", "papers", "recipes", "scale", "time"}
RUN_TESTS = "\nfor name in dir():\n    if name.startswith('test_'):\n        globals()[name]()\n"


def cases(paths):
    slow = [pytest.mark.slow]
    return [pytest.param(path, id=path.stem, marks=slow * (path.stem in SLOW)) for path in paths]


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_page(page, folder):
    (folder / "page.py").write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))) + RUN_TESTS)
    return python(folder, "page.py")


@pytest.mark.parametrize("page", cases(PAGES))
def test_a_page_of_the_manual(page, tmp_path):
    assert run_page(page, tmp_path)


def test_the_readme_prints_what_it_shows(tmp_path):
    def numbers(text):
        return [float(number.replace(",", "")) for number in NUMBER.findall(text)]

    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    printed = "\n".join(run_page(ROOT / "README.md", tmp_path).splitlines()[: shown.count("\n")])
    assert NUMBER.sub("N", printed).split() == NUMBER.sub("N", shown).split()
    # Rounding can differ between processors, and move a survivor or two.
    assert numbers(printed) == pytest.approx(numbers(shown), rel=0.03)


def test_the_demo_shows_one_reported_and_one_withheld_number(tmp_path):
    sound, masked = python(tmp_path, "-m", "jaxrobust", "demo").split("2. The same network")
    assert "Robust accuracy" in sound
    assert "WITHHELD" in masked
    assert "%" not in masked


@pytest.mark.parametrize("path", cases(NOTEBOOKS))
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
