"""The folder of a run: its journal, its notes, and the best report so far."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import safetensors.numpy

from jaxrobust.errors import InputError
from jaxrobust.host.provenance import summarised
from jaxrobust.reports import saved
from jaxrobust.reports.loading import load
from jaxrobust.reports.report import Report
from jaxrobust.runtime import hosts
from jaxrobust.runtime.placement import Placement
from jaxrobust.storage import claim, files, tensors
from jaxrobust.storage.journal import Journal, open_journal

R = TypeVar("R", bound=Report)

UNION = {"settings (protocol)": tensors.digest("union")}
"""A union's fingerprint. Each of its threats has a folder with the rest."""


class Folder:
    """What a run keeps on disk while it holds the lock. With no path, it keeps nothing.

    Attributes:
        path: Where it is. Over several hosts, only the first has one.
        journal: The run's journal.
        fingerprint: The run's digests.
        stored: What the folder's report is, if it has one.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        journal: Journal | None = None,
        share: Callable[[bytes], bytes] = bytes,
        fingerprint: Mapping[str, str] | None = None,
    ) -> None:
        self.fingerprint = dict(fingerprint or {})
        self.path = None if path is None else Path(path)
        self.journal = journal or Journal()
        self.stored = None if self.path is None else saved.summary(self.path)
        self._share = share

    @property
    def has_finished_report(self) -> bool:
        """Whether a run has come to its end here."""
        return self.stored is not None and self.stored.is_finished

    def keep(self, report: Report) -> bool:
        """Save a report and say so, unless it is unfinished and the folder's is not."""
        if self.path is None or (report.unfinished and self.has_finished_report):
            return False
        saved.write(self.path, report.kind, report, overwrite=True)
        self.stored = saved.summary(self.path)
        if self.journal.claim is not None:
            self.journal.claim.take_over()
        return True

    def close_run(self, report: R) -> R:
        """Save a white-box run's finished report, and remove what only served to go on."""
        if self.keep(report) and self.path is not None:
            self.journal.is_spent = True
            (self.path / claim.CHECKPOINT).unlink(missing_ok=True)
        return report

    def finished_report(self) -> Any:
        """The report of this very run, if it has come to its end here. Every host must ask."""
        is_there = (
            self.stored is not None
            and self.stored.is_finished
            and self.stored.fingerprint == summarised(self.fingerprint)
        )
        if not self._share(b"yes" if is_there else b""):
            return None
        if self._share is bytes:
            assert self.path is not None
            return load(self.path)
        return _shared_report(self.path, self._share)

    def read(self, name: str) -> tensors.Arrays:
        """The arrays that `write` left under a name, if any. Every host must ask."""
        path = None if self.path is None else self.path / name
        stored = self._share(path.read_bytes() if path and path.exists() else b"")
        try:
            return tensors.unpack(safetensors.numpy.load(stored)) if stored else {}
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{path or name} is damaged, or is not jaxrobust's, and the run would overwrite "
                "it. Move it, or name a new folder."
            ) from error

    def write(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Replace the arrays under a name."""
        if self.path is not None:
            with files.replacing(self.path / name) as temporary:
                temporary.write_bytes(safetensors.numpy.save(tensors.pack(arrays)))


def _shared_report(path: Path | None, share: Callable[[bytes], bytes]) -> Any:
    """Only the first host can read the folder, so it sends the others the report's files."""
    own = [] if path is None else [path / claim.REPORT, *path.glob("arrays-*.safetensors")]
    names = share("/".join(file.name for file in own).encode()).decode().split("/")
    with tempfile.TemporaryDirectory() as copy:
        for name in names:
            Path(copy, name).write_bytes(share(b"" if path is None else (path / name).read_bytes()))
        return load(copy)


@contextlib.contextmanager
def open_folder(
    path: str | Path | None,
    digests: Mapping[str, str],
    share: Callable[[bytes], bytes] = bytes,
    oldest: int = 1,
    follows: Iterable[Mapping[str, str]] = (),
) -> Iterator[Folder]:
    """`open_journal`, in a folder whose report, if any, is its run's own."""
    with open_journal(path, digests, share, oldest, follows) as journal:
        folder = Folder(path, journal, share, digests)
        if folder.stored is not None and journal.claim is not None:
            own = folder.stored.fingerprint in map(summarised, (digests, journal.claim.owner))
            if not (own or (digests == UNION and folder.stored.kind == "union")):
                raise InputError(
                    f"{path} holds a report that its run did not make, and the run would overwrite "
                    f"it. Move its {claim.REPORT} and its arrays, or name a new folder."
                )
        yield folder


@contextlib.contextmanager
def shared_folder(
    path: str | Path | None,
    digests: dict[str, str],
    placement: Placement,
    follows: Iterable[Mapping[str, str]] = (),
) -> Iterator[Folder]:
    """A white-box run's. Of several hosts, the first keeps it and tells the rest what it reads."""
    if placement.spans_hosts:
        hosts.require_agreement(digests | {"folder": f"{path is None:07d}"})
    if path is None or not placement.spans_hosts:
        with open_folder(path, digests, oldest=claim.VERSION, follows=follows) as folder:
            yield folder
        return
    share = hosts.from_first_host
    with contextlib.ExitStack() as stack:
        folder = Folder(None, Journal(None, share), share, digests)
        refusal = b""
        try:
            if jax.process_index() == 0:
                folder = stack.enter_context(open_folder(path, digests, share, claim.VERSION))
        except InputError as error:
            refusal = str(error).encode()
        if refusal := share(refusal):
            raise InputError(refusal.decode())
        yield folder
