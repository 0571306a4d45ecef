"""Rebuild every stored version, and verify it against the trainer's digests.

    refit verify uri=s3://bucket/run1
    refit verify uri=s3://bucket/run1 version=v7     that one, and those that it is rebuilt from
    refit verify uri=s3://bucket/run1 seed=base      a history that starts from a seed needs it

Every stored record is read, snapshots too, and each fault is named. It holds one copy of the model: in memory up
to `memory_bytes`, and in `spill_dir` beyond.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from omegaconf import DictConfig

from refit.pipeline.cli.histories import Replay, chosen, followed
from refit.pipeline.cli.terminal import count, plain, progress_bars
from refit.pipeline.config.build import open_history
from refit.pipeline.errors import IntegrityError, MissingError, WeightsError
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import History


class _Step(NamedTuple):
    number: int
    read: Callable[[int], Entry]
    suffix: str = ""
    by_snapshot: bool = False  # its base is not rebuilt, so the snapshot that follows is its proof


def run(config: DictConfig) -> None:
    faults, unproven, proven = list[str](), 0, list[_Step]()
    with open_history(config) as session, progress_bars() as progress:
        history = followed(session)
        last, replay = chosen(history, config), Replay(session, history)
        if not last.fingerprint:
            return _check_foreign(history, last, only=config.version is not None)
        steps = list(_steps(history, last, only=config.version is not None))
        for done, step in enumerate(steps):
            progress("verify", done * last.total_bytes, len(steps) * last.total_bytes)
            name = f"entry {step.number}"
            try:
                name = (entry := step.read(step.number)).version
                if replay.step(entry, newest=step.number == last.number) or step.by_snapshot:
                    verdict = "ok"
                    proven.append(step)
                else:
                    verdict, unproven = "not proven, as its base could not be rebuilt", unproven + 1
            except (MissingError, IntegrityError, WeightsError) as error:
                replay.lose()
                if history.log.refresh_floor() > step.number:
                    continue  # clean-up removed it meanwhile
                verdict = f"FAILED: {error}"
                faults.append(str(error))
            print(plain(f"{name}{step.suffix}: {verdict}"), flush=True)
    if faults or unproven:
        raise IntegrityError(
            f"verify: {len(faults):,} failed, {unproven:,} could not be rebuilt, {len(proven):,} proven."
            + "".join(f" The first fault: {fault}" for fault in faults[:1])
        )
    snapshots = sum(bool(step.suffix) for step in proven)
    print(f"Proved {count(len(proven) - snapshots, 'version')} and {count(snapshots, 'snapshot')}, bit for bit.")


def _check_foreign(history: History, last: Entry, only: bool) -> None:
    """Another tool's history has no digests to prove; rebuilding a version checks the checksums that it does have."""
    entries = [last] if only else list(history.entries(last))[::-1]
    for entry in entries:
        history.version(entry)
        print(plain(f"{entry.version}: ok"), flush=True)
    print(f"Rebuilt {count(len(entries), 'version')} of another tool. Only tensors that it gave checksums are checked.")


def _steps(history: History, last: Entry, only: bool) -> Iterator[_Step]:
    """Entries and snapshots, in an order in which each can be applied to the one before."""
    known = {entry.number: entry for entry in history.entries(last)}
    snapshots = {number for number in history.snapshots() if number <= last.number}
    seeded = 0 in known or (1 in known and known[1].parent is not None)
    first = history.log.floor or (0 if seeded else 1)
    if only:
        first = max([first, *snapshots, *(number for number, entry in known.items() if entry.parent is None)])
    for number in range(first, last.number + 1):
        yield _Step(number, history.entry, by_snapshot=number == first and number in snapshots)
        if number in snapshots:
            yield _Step(number, history.snapshot, " (snapshot)")
