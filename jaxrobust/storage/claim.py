"""Which run a folder belongs to, as its `run.json` says."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxrobust.errors import InputError
from jaxrobust.storage import files
from jaxrobust.storage.tensors import digest

VERSION = 3
"""A white-box run goes on only from this version. A metered run's entries are as in version 1."""
CLAIM = "run.json"
CHECKPOINT = "run.checkpoint"
NOTES = "run.notes"
POINTS = "run.points"
REPORT = "report.json"
_FIRST_JOURNAL = "run.journal"
_JOURNAL = re.compile(r"run(-[0-9a-f]{16})?\.journal")
_DIGESTED_ANEW = ("settings (goal)", "settings (attack)", "settings (recipes)")
"""Version 3 digests these in another way. A metered run still compares each query that it reads."""


class Claim:
    """A run's right to a folder, which must be locked. Any other run is refused.

    A run that follows the owner, such as a stronger preset, gets a journal of its own. So the owner
    can still go on, until the follower calls `take_over`.

    Args:
        folder: The folder.
        fingerprint: The run's digests, by the names that a refusal gives.
        oldest: The earliest version that it can go on from.
        follows: The fingerprints of the runs that it may follow.

    Attributes:
        owner: The fingerprint of the run that the folder belongs to.
        journal: Where this run's journal is.
    """

    def __init__(
        self,
        folder: Path,
        fingerprint: Mapping[str, str],
        oldest: int,
        follows: Iterable[Mapping[str, str]],
    ) -> None:
        self._path = folder / CLAIM
        self._fingerprint = dict(fingerprint)
        self._is_follower = False
        self.owner = self._fingerprint
        self.journal = folder / _FIRST_JOURNAL
        if not self._path.exists():
            require_room(folder)
            self._write()
            return
        version = self._read(oldest)
        changed = [name for name in fingerprint if self.owner.get(name) != fingerprint[name]]
        if version < VERSION:
            changed = [name for name in changed if name not in _DIGESTED_ANEW]
        if not changed:
            return
        if self.owner not in follows:
            raise InputError(
                f"{folder} holds another run. What changed: {', '.join(changed)}. "
                "Undo that to go on with it, or name a new folder."
            )
        self._is_follower = True
        self.journal = folder / f"run-{digest(self._fingerprint)[:16]}.journal"

    def take_over(self) -> None:
        """Make the folder this run's, and remove the journals of those that it followed."""
        if not self._is_follower:
            return
        self._write()
        self._is_follower = False
        self.owner = self._fingerprint
        for path in self._path.parent.iterdir():
            if _JOURNAL.fullmatch(path.name) and path != self.journal:
                path.unlink()

    def _write(self) -> None:
        claim = {"version": VERSION, "run": self._fingerprint, "journal": self.journal.name}
        files.write_text(self._path, json.dumps(claim, indent=1))

    def _read(self, oldest: int) -> int:
        """Learn the owner and its journal, and give the version."""
        path = self._path
        try:
            stored = json.loads(path.read_bytes())
            version = int(stored["version"])
            self.owner = dict(stored.get("run", {}))
            journal = stored.get("journal", _FIRST_JOURNAL)
            if not _JOURNAL.fullmatch(journal):
                raise ValueError(f"{journal} is not the name of a journal")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged, or is not jaxrobust's. It is left as it is. Name a new folder."
            ) from error
        if version > VERSION:
            raise InputError(f"{path} was written by a newer jaxrobust. Upgrade to go on with it.")
        if version < oldest:
            raise InputError(
                f"{path.parent} was begun by an earlier jaxrobust, whose search this one cannot go "
                "on with. It is left as it is, and jrb.load opens its report if the run had ended. "
                "Name a new folder."
            )
        self.journal = path.with_name(journal)
        return version


def require_room(folder: Path) -> None:
    """Refuse a folder that has no run, but has a file of a name that a run would write."""
    names = (REPORT, _FIRST_JOURNAL, CHECKPOINT, NOTES, POINTS)
    taken = [name for name in names if (folder / name).exists()]
    if taken and not (folder / CLAIM).exists():
        raise InputError(
            f"{folder} has no run to go on with, and a new one would overwrite its "
            f"{' and '.join(taken)}. Name a new folder, or move what is in the way."
        )
