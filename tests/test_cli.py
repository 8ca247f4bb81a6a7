import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrobust as jrb
from jaxrobust import arguments
from jaxrobust.cli import main
from jaxrobust.spelling import for_command_line
from tests.models import KEY, linear

ROOT = Path(__file__).parent.parent
MODEL, X, Y = linear()
BYTES = np.round(255 * X).astype(np.uint8)
OTHER = linear(seed=1)[0]


def sound():
    return MODEL


def hidden():
    return jrb.from_function(lambda x: MODEL((x * 32).round() / 32))


def softmax():
    return jrb.from_function(lambda x: jax.nn.softmax(MODEL(x)))


def flat():
    return jrb.from_function(lambda x: MODEL(x @ np.eye(X.shape[1], dtype=np.float32)))


def broken():
    raise RuntimeError("no weights")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("bytes.npz", x=BYTES, y=Y)
    np.savez("named.npz", images=X, labels=Y)
    np.save("x.npy", X.astype(">f8"))
    np.save("y.npy", Y)
    np.savez("scaled.npz", x=np.float32(BYTES), y=Y)

    def run(line):
        try:
            status = main(line.replace("@", "tests.test_cli:").split())
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def test_evaluate_show_and_verify(command, tmp_path):
    status, printed = command("evaluate @sound bytes.npz --divide 255 --eps 8/255 --folder out")
    expected = jrb.evaluate(MODEL, jrb.Linf(8 / 255), np.float32(BYTES / 255), Y, key=KEY)
    expected = replace(expected, seconds=jrb.load("out").seconds)
    assert (status, printed) == (0, for_command_line(f"{expected}\n", takes_output=False))
    assert command("show out --markdown a.md --csv a.csv") == (0, printed)
    assert (tmp_path / "a.md").read_text() == expected.to_markdown()
    assert command("verify out @sound")[0] == 0
    assert command("verify out @OTHER")[0] == 1


def test_a_failed_check_has_status_1(command):
    assert command("check @sound x.npy y.npy")[0] == 0
    status, printed = command("check @hidden x.npy y.npy")
    assert status == 1
    assert "Obstacle: rounding" in printed


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("evaluate @sound bytes.npz --eps 0.1", 2, "--divide 255"),
        ("evaluate @sound x.npy y.npy --eps 8/0", 2, "8/255"),
        ("evaluate @sound x.npy --eps 0.1", 2, "x alone"),
        ("check @sound named.npz", 2, "no array named 'x'"),
        ("check @sound missing.npz", 2, "cannot be read"),
        ("check @absent x.npy y.npy", 2, "cannot be loaded"),
        ("check tests.models:affine x.npy y.npy", 2, "takes arguments"),
        ("check sound x.npy y.npy", 2, "module:function"),
        ("check @broken x.npy y.npy", 3, "no weights"),
        ("evaluate @sound scaled.npz --bounds 0 255 --eps 8/255", 2, "Pass --eps 8, or"),
        ("evaluate @sound x.npy y.npy --eps 0.1 --levels 7", 2, "or drop --levels"),
        ("evaluate @sound x.npy y.npy --eps 0.1 --time-limit -1", 2, "--time-limit must"),
        ("evaluate @softmax x.npy y.npy --eps 0.1", 2, 'Pass output="probabilities"'),
        ("show .", 2, "not a saved report"),
    ],
)
def test_bad_input_and_crashes_are_told_from_a_failed_check(command, line, status, message):
    found, printed = command(line)
    assert found == status
    assert message in printed


@pytest.mark.parametrize(
    "line",
    [
        f"show {ROOT}/tests/saved/v2/evaluation",
        "evaluate @sound x.npy y.npy --eps 0.1 --preset quick",
    ],
)
def test_an_export_replaces_a_file_only_with_overwrite(command, line, tmp_path):
    (notes := tmp_path / "notes.md").write_text("mine")
    status, printed = command(f"{line} --markdown notes.md")
    assert (status, notes.read_text()) == (2, "mine")
    assert "or pass --overwrite to replace it" in printed
    assert command(f"{line} --markdown notes.md --overwrite")[0] == 0
    assert "REPORTABLE" in notes.read_text()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("check @sound scaled.npz", "--divide 255"),
        ("check @sound centred.npz", "--unbounded"),
        ("estimate @sound scaled.npz --bounds 0 255 --eps 8/255", "--divide 255 with --bounds 0 1"),
    ],
)
def test_advice_names_flags_that_work(command, line, advice):
    np.savez("centred.npz", x=X - 0.5, y=Y)
    status, printed = command(line)
    assert status == 2
    assert advice in printed
    assert command(f"{line} {advice.replace(' with', '')}")[0] == 0


def test_rows_in_another_layout_are_refused_with_what_to_save(command):
    np.savez("data.npz", x=X.reshape(-1, 3, 4), y=Y)
    status, printed = command("check @flat data.npz")
    assert status == 2
    assert "save x.reshape(len(x), -1) in the data file" in printed
    assert command("check @flat x.npy y.npy")[0] == 0


def test_a_csv_file_is_refused_with_a_way_to_convert_it(command):
    pd.DataFrame(X).assign(label=Y).to_csv("data.csv", index=False)
    status, printed = command("check @sound data.csv")
    assert status == 2
    scope = {"np": np, "pd": pd, "path": "data.csv"}
    for step in "x = pd.read_csv(path)", 'y = x.pop("label")', 'np.savez("data.npz", x=x, y=y)':
        assert step in printed
        exec(step, scope)
    assert command("check @sound data.npz")[0] == 0


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_gives_its_arrays_or_a_refusal(save, tmp_path):
    save(path := tmp_path / "data.npz", x=X[:4], y=Y[:4])
    whole = path.read_bytes()
    cut = [whole[:length] for length in range(0, len(whole), 7)]
    changed = [whole[:at] + bytes([whole[at] ^ 85]) + whole[at + 1 :] for at in range(len(whole))]
    refusals = []
    for damaged in cut + changed:
        path.write_bytes(damaged)
        try:
            np.testing.assert_equal(arguments.data(path, None, None, None), (X[:4], Y[:4]))
        except jrb.InputError as error:
            refusals.append(str(error))
    assert len(refusals) > len(cut)
    assert all("np.savez" in refusal for refusal in refusals)


def test_importing_starts_no_backend_and_loads_no_framework():
    script = (
        "import sys, jax, jaxrobust as jrb; jrb.PGD(), jrb.Linf(0.1); jrb.use_cpu_cores(3);"
        "print(len(jax.devices('cpu')), {'torch', 'flax', 'matplotlib'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "3 set()"


@pytest.mark.slow
def test_a_second_process_compiles_nothing(command, tmp_path):
    settings = {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    settings |= {"JAX_ENABLE_COMPILATION_CACHE": "true", "PYTHONPATH": str(ROOT)}
    line = "-m jaxrobust evaluate tests.test_cli:sound x.npy y.npy --eps 0.03 --preset quick"

    def stored():
        done = subprocess.run(
            [sys.executable, *line.split()], env=os.environ | settings, capture_output=True
        )
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.split(b"\nTime")[0], set(tmp_path.rglob("*-cache"))

    first = stored()
    assert first[1]
    assert stored() == first
