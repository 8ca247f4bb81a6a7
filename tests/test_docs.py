"""The README's example and the notebook run as written."""

import json
import re
from pathlib import Path

import matplotlib

ROOT = Path(__file__).parents[1]


def test_the_readme_example(capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("Verdict     REPORTABLE")


def test_the_first_notebook():
    matplotlib.use("agg")
    notebook = json.loads((ROOT / "notebooks/first_evaluation.ipynb").read_text(encoding="utf-8"))
    names = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["report"].reportable
    assert not names["masked"].reportable
