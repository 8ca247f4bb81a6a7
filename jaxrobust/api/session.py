"""The frame around a white-box protocol: its devices, its journal, its progress and its report."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxrobust.api import provenance
from jaxrobust.api.progress import progress_bar
from jaxrobust.checks.check import Check
from jaxrobust.core import hosts
from jaxrobust.core.campaign import Campaign
from jaxrobust.core.devices import Launcher, make_launcher
from jaxrobust.core.dispatch import Dispatcher
from jaxrobust.core.task import Rows, Task
from jaxrobust.errors import InputError
from jaxrobust.reports.parts import Provenance, ThreatModel
from jaxrobust.reports.report import Report
from jaxrobust.storage.journal import Journal, open_journal

R = TypeVar("R", bound=Report)

_CPU_NARROWING, _ACCELERATOR_NARROWING = (12, 2), (1, 64)
"""A tile holds at most one in so many of a device's rows, and at least so many."""


@dataclass(frozen=True)
class Placement:
    """Where and how a run is carried out. None of it changes the result, beyond rounding."""

    devices: Sequence[jax.Device] | int | None = None
    tile: int | None = None
    fast_gradient: bool = True
    folder: str | Path | None = None
    progress: bool | None = None


@dataclass(frozen=True)
class Session:
    """A campaign under way, and what its report will say of the run."""

    campaign: Campaign
    made: Provenance
    folder: str | Path | None

    def detached(self) -> "Session":
        """The same from here on, but leaving the folder as it is."""
        self.campaign.journal = Journal()
        return replace(self, folder=None)

    def report(
        self, kind: type[R], checks: Iterable[Check], budget: str, rule: str = "", **fields: Any
    ) -> R:
        """Verify the worst points once more, and write the report, in the folder too if any."""
        campaign, task = self.campaign, self.campaign.task
        rule = rule or task.goal.describe()
        if task.model.stochastic:
            rule += f", shown to hold on most of {campaign.draws} fresh draws"
        source = "the model" if task.search_model is None else "a search model"
        source += ", repaired" * (campaign.stand_in is not None)
        words = {
            "goal": rule,
            "knowledge": f"White box, with the gradients of {source}",
            "budget": budget,
        }
        rows, examples = campaign.rows, campaign.finish()
        report = kind(
            threat_model=ThreatModel.of(task.threat, rows.x.shape[1:], **words),
            examples=examples,
            checks={check.name: check for check in checks},
            attacks=tuple(campaign.attempts),
            cost=campaign.cost,
            inputs=provenance.snapshot(rows.x, rows.aim, rows.ids, task.threat),
            provenance=self.made,
            **fields,
        )
        return kept_in(self.folder, report)


def kept_in(folder: str | Path | None, report: R) -> R:
    """Save a finished run's report beside its journal."""
    if folder is not None:
        report.save(folder)
    return report


@contextlib.contextmanager
def open_session(
    task: Task,
    rows: Rows,
    settings: Mapping[str, Any],
    placement: Placement,
    *,
    draws: int = 1,
    nearest: bool = False,
    jobs_per_row: int = 16,
    narrowing: tuple[int, int] | None = None,
) -> Iterator[Session]:
    """Score the clean rows, and begin a run or go on with the one in the folder.

    Args:
        task: What all rows share.
        rows: The rows.
        settings: All else that decides the result.
        placement: Where to run.
        draws: The draws behind each verdict.
        nearest: Whether each row's nearest success is kept.
        jobs_per_row: The most that one stage is expected to have.
        narrowing: For a CPU, in place of `_CPU_NARROWING`.
    """
    launch = make_launcher(task, rows.x, placement.devices, placement.tile, placement.fast_gradient)
    if launch.traced:
        raise InputError("This runs on the host. Under jit or vmap, use jrb.run.")
    rows, n = jax.device_get(rows), len(rows.x)
    # Late stages have few jobs, and would leave wide tiles mostly idle.
    parts, fewest = (narrowing or _CPU_NARROWING) if launch.on_cpu else _ACCELERATOR_NARROWING
    tile = placement.tile or max(n // (parts * launch.shards), fewest)
    dispatch = Dispatcher(launch, rows.x, jobs_per_row * n, int(tile))
    shared = {"key": task.key, "goal": task.goal, "row_ids": rows.ids, "draws": draws}
    settings = {**settings, **shared, "search_model": task.search_model}
    digests = provenance.fingerprint(task.model, task.threat, rows.x, rows.aim, settings)
    made = provenance.record(digests, task.key, draws, list(launch.mesh.devices.flat))
    with (
        _journal(placement.folder, digests, launch) as journal,
        progress_bar(placement.progress) as bar,
    ):
        options: dict[str, Any] = {
            "draws": draws,
            "nearest": nearest,
            "journal": journal,
            "progress": bar,
        }
        writes = not launch.spans_hosts or jax.process_index() == 0
        yield Session(
            Campaign(task, rows, dispatch, **options), made, placement.folder if writes else None
        )


@contextlib.contextmanager
def _journal(
    folder: str | Path | None, digests: dict[str, str], launch: Launcher
) -> Iterator[Journal]:
    """Over several hosts, the first keeps the journal, and tells the others what it reads."""
    if launch.spans_hosts:
        hosts.require_agreement(digests | {"folder": f"{folder is None:07d}"})
    if folder is None or not launch.spans_hosts:
        with open_journal(folder, digests) as journal:
            yield journal
    else:
        with contextlib.ExitStack() as stack:
            journal, refusal = Journal(None, hosts.from_first_host), b""
            try:
                if jax.process_index() == 0:
                    journal = stack.enter_context(
                        open_journal(folder, digests, hosts.from_first_host)
                    )
            except InputError as error:
                refusal = str(error).encode()
            if refusal := hosts.from_first_host(refusal):
                raise InputError(refusal.decode())
            yield journal
