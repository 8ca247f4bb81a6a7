"""Nothing of the user's is overwritten, changed behind a report's back, or named in an export."""

import json
import shutil
import threading
import tracemalloc
from concurrent import futures
from dataclasses import replace

import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.provenance import snapshot
from jaxrobust.objectives.rule import Aim
from jaxrobust.reports import saved
from jaxrobust.reports.parts import Adaptation
from jaxrobust.reports.paths import without_folders
from tests.make_saved import FOLDER
from tests.models import peer

KINDS = sorted(path.name for path in (FOLDER / "v2").iterdir())
FORMATS = ("csv", "html", "latex", "markdown")


def stored(name):
    return jrb.load(FOLDER / "v2" / name)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("name", KINDS)
def test_only_the_same_report_is_saved_over_another_without_asking(name, tmp_path):
    report = stored(name)
    other = stored("query" if name == "evaluation" else "evaluation")
    report.save(tmp_path)
    replace(report, seconds=1.5).save(tmp_path)
    before = contents(tmp_path)
    for different in (other, replace(report, checks={}), replace(report, unfinished="Stopped.")):
        with pytest.raises(jrb.InputError, match=r"another report.*overwrite=True"):
            different.save(tmp_path)
    assert contents(tmp_path) == before
    other.save(tmp_path, overwrite=True)
    assert jrb.load(tmp_path).details() == other.details()


def test_class_names_can_be_added_to_a_saved_report_and_are_not_lost(tmp_path):
    report = stored("evaluation")
    for each in (report, report.with_class_names(["a", "b", "c"]), report):
        each.save(tmp_path)
    assert jrb.load(tmp_path).class_names == ("a", "b", "c")


@pytest.mark.parametrize("text", ['{"accuracy": 0.9}', "[1]", "not JSON"])
def test_a_save_leaves_the_users_own_files(text, tmp_path):
    own = tmp_path / "arrays-0123456789abcdef.safetensors"
    own.write_text("mine")
    (tmp_path / "report.json").write_text(text)
    before = contents(tmp_path)
    with pytest.raises(jrb.InputError, match="overwrite=True"):
        stored("evaluation").save(tmp_path)
    assert contents(tmp_path) == before
    stored("evaluation").save(tmp_path, overwrite=True)
    assert own.read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_writers_one_report_opens_and_the_other_is_told(overwrite, tmp_path):
    reports = stored("evaluation"), stored("query")
    start = threading.Barrier(2)

    def save(report, folder):
        start.wait()
        try:
            report.save(folder, overwrite=overwrite)
        except jrb.InputError:
            return []
        return [report.kind]

    with futures.ThreadPoolExecutor(2) as pool:
        for trial in range(10):
            folder = tmp_path / str(trial)
            first, second = pool.map(save, reports, [folder, folder])
            assert len(first + second) == (2 if overwrite else 1)
            assert jrb.load(folder).kind in first + second


def test_a_report_opens_while_it_is_being_replaced(tmp_path, monkeypatch):
    stored("evaluation").save(tmp_path)
    later, read_arrays = stored("query"), saved._read_arrays

    def after_a_save(*arguments):
        later.save(tmp_path, overwrite=True)
        return read_arrays(*arguments)

    monkeypatch.setattr(saved, "_read_arrays", after_a_save)
    assert jrb.load(tmp_path).kind == "query"


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("compared", [False, True])
def test_an_export_replaces_other_content_only_if_asked(form, compared, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrobust.reports.page.whole", lambda *_: "A page without its plots.")
    report = stored("evaluation")
    export = getattr(jrb.compare({"a": report, "b": report}) if compared else report, f"to_{form}")
    path = tmp_path / "mine"
    path.write_text("mine")
    with pytest.raises(jrb.InputError, match=r"mine exists.*overwrite=True"):
        export(path)
    with pytest.raises(jrb.InputError, match="is a folder"):
        export(tmp_path, overwrite=True)
    assert contents(tmp_path) == {path: b"mine"}
    assert export(path, overwrite=True) == export(path) == path.read_bytes().decode()


def test_a_file_system_without_links_is_guarded_too(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    text = stored("evaluation").to_markdown(tmp_path / "report.md")
    with pytest.raises(jrb.InputError, match="exists"):
        stored("query").to_markdown(tmp_path / "report.md")
    assert contents(tmp_path) == {tmp_path / "report.md": text.encode()}


def read_only_view(tmp_path):
    source = np.ones((4, 3), np.float32)
    view = source[:]
    view.flags.writeable = False
    return view, lambda: source.fill(0)


def frame(tmp_path):
    source = peer("pandas").DataFrame(np.ones((4, 3), np.float32))

    def edit():
        source.iloc[:, :] = 0

    return source.to_numpy(), edit


def memory_map(tmp_path, shape=(4, 3)):
    source = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, shape)
    source.fill(1)
    return np.load(tmp_path / "x.npy", mmap_mode="r"), lambda: source.fill(0)


@pytest.mark.parametrize("make", [read_only_view, frame, memory_map])
def test_a_report_keeps_its_inputs_when_their_source_is_edited(make, tmp_path):
    given, edit = make(tmp_path)
    column = given[:, 0]
    aim = Aim({"value": column}, column)
    inputs = snapshot(given, aim, column, jrb.Linf(1), {"mask": given}, {"eps": column})
    edit()
    assert not given.any()
    kept = inputs.x, inputs.y["value"], inputs.targets, inputs.row_ids, inputs.context["mask"]
    assert all(array.all() for array in (*kept, inputs.limits["eps"]))


def test_a_large_memory_map_is_copied_once_and_not_into_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrobust.storage.copies._MOST_BYTES_IN_MEMORY", 1 << 16)
    given, edit = memory_map(tmp_path, (1024, 1024))
    threat = jrb.Linf(1)
    tracemalloc.start()
    kept = snapshot(given, Aim(None), None, threat).x
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    edit()
    assert kept.all()
    assert peak < given.nbytes / 8
    assert np.shares_memory(snapshot(kept, Aim(None), None, threat).x, kept)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at /Users/Jane Doe/my paper/net.py:12. Then 8/255", "at net.py:12. Then 8/255"),
        (r"at C:\Users\Jane Doe\net.py:12, twice", "at net.py:12, twice"),
        ("8/255 at ../jane/net.py:3 and /a/b/c.py:4", "8/255 at net.py:3 and c.py:4"),
        ("OSError('{folder}/gone/weights.pt') at 8/255", "OSError('weights.pt') at 8/255"),
        ("Read {folder}/model.onnx, and 1/2 of it.", "Read model.onnx, and 1/2 of it."),
        ("Loaded from {folder}. Then 1/2.", "Loaded from (a folder). Then 1/2."),
        ("~/jane/model.onnx", "model.onnx"),
        ("POST https://example.org/usr/lib and /v1/predict, a / b, eps 8/255 /", None),
    ],
)
def test_a_path_is_cut_down_to_its_files_name(text, expected, tmp_path):
    folder = tmp_path / "Jane Doe" / "my paper"
    folder.mkdir(parents=True)
    assert without_folders(text.format(folder=folder)) == (expected or text)


def test_no_export_of_a_report_that_was_saved_with_paths_names_a_folder(tmp_path):
    folder = shutil.copytree(FOLDER / "v1/defended", tmp_path / "old")
    place = "/home/Jane Doe/net.py:7"
    body = json.loads((folder / "report.json").read_text().replace("make_saved.py:22", place))
    del body["sha256"]
    (folder / "report.json").write_text(json.dumps(body | {"sha256": saved._checksum(body)}))
    report = jrb.load(folder)
    error = f"OSError('{tmp_path}/weights.pt')"
    check = jrb.Check("translation", jrb.Verdict.SKIPPED, error, place, {"at": [place, tmp_path]})
    report = replace(
        report,
        checks={**report.checks, check.name: check},
        adaptations=(Adaptation("gradient", place, place),),
        unfinished=error,
    )
    report.save(tmp_path / "new")
    texts = [getattr(report, f"to_{form}")() for form in FORMATS]
    texts += [str(report), report.methods(), (tmp_path / "new/report.json").read_text()]
    assert report.obstacles[0].source == "net.py:7"
    assert not [text for text in texts if "Jane" in text or tmp_path.parent.name in text]
