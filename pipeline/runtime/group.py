"""The ranks of one trainer or one engine, and how they come to one verdict.

They talk through a key-value store, never through collectives: it works from any thread, cannot disturb the group that
trains or serves, outlives a missed deadline, and can say who is missing. Ranks trust each other, as in
`torch.distributed`, so values are pickled.
"""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from refit.pipeline.errors import ConfigError, DeadlineError, RefitError, StoreError

if TYPE_CHECKING:  # `ALONE` needs no torch
    import torch.distributed as dist

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K")
MAX_RANKS = 1 << 16
_VALUE_BYTES = 4 << 20  # a TCPStore drops the connection of a client that sends over 8 MiB


class Group:
    """Rank `rank` of `size` processes that share a `torch.distributed.Store`. All make the same calls in one order."""

    def __init__(self, store: "dist.Store | None", rank: int, size: int) -> None:
        if not 0 <= rank < size or (store is None and size > 1):
            raise ConfigError(f"A group needs a store and 0 <= rank < size; found rank {rank} of {size}.")
        if size > MAX_RANKS:
            raise ConfigError(f"This group has {size:,} ranks; the limit is {MAX_RANKS:,}.")
        self.rank, self.size = rank, size
        self.store: Any = store  # it takes bytes, though its type stubs say str
        self.timeout_s = 300.0
        self._channels: Counter[str] = Counter()
        self._round = self._tidied = 0
        self._met = self._missed = False  # whether any round had a result; whether one passed its deadline
        self.abstained = False  # whether the last `agree` failed because a rank had gone on without it
        self._abandon: Callable[[], None] | None = None
        self._parts: list[tuple[int, str]] = []  # round and key, of this rank's large values

    @staticmethod
    def of(group: "Group | dist.ProcessGroup | None", name: str, timeout_s: float) -> "Group":
        """A new channel on what the user passed as `group=`."""
        if isinstance(group, Group):
            return group._open(name, timeout_s)
        import torch.distributed as dist

        if group is None:
            if not (dist.is_available() and dist.is_initialized()):
                return ALONE.channel(name, timeout_s)
            group = dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group= is {group!r}; give a process group that this rank is in, or refit.ALONE.")
        store = dist.distributed_c10d._get_process_group_store(group)
        return Group(store, group.rank(), group.size())._open(name, timeout_s)

    def _open(self, name: str, timeout_s: float) -> "Group":
        """Counted in the store, because its keys can outlive this object and this process.

        A number that some rank has given up on is skipped, so ranks that opened unequally often get back in step.
        """
        if self.size == 1:
            return self.channel(name, timeout_s)
        try:
            while True:
                count = self.store.add(f"refit/{name}/opened/{self.rank}", 1)
                if not self.store.check([mark := f"refit/{name}/abandoned/{count}"]):
                    break
        except RuntimeError as error:
            raise StoreError(f"{name}: lost contact with the other ranks: {error}") from error
        channel = self.channel(f"{name}{count}", timeout_s)
        channel._abandon = partial(self.store.set, mark, "1")
        return channel

    def close(self) -> None:
        """If the others never came, they should not look for this rank here."""
        if self._abandon and self._missed and not self._met:
            with contextlib.suppress(RuntimeError):
                self._abandon()

    def channel(self, name: str, timeout_s: float | None = None) -> "Group":
        """The same ranks with an order of calls of their own, as each thread needs."""
        if self.size == 1:
            return Group(None, 0, 1)
        from torch.distributed import PrefixStore

        self._channels[name] += 1
        prefix = f"refit/{name}/{self._channels[name]}"
        channel = Group(PrefixStore(prefix, self.store), self.rank, self.size)
        channel.timeout_s = self.timeout_s if timeout_s is None else timeout_s
        return channel

    def agree(self, what: str, local: Callable[[], T], decide: Callable[[list[T]], U], patience: float = 1) -> U:
        """Run `local` on every rank and `decide` on the leader; all get its result, or all raise.

        `patience` is how many deadlines `decide` may use up.
        """
        if self.size == 1:
            return decide([local()])
        return self.agree_and_keep(what, lambda: (None, local()), decide, patience)[1]

    def agree_and_keep(
        self, what: str, local: Callable[[], tuple[K, T]], decide: Callable[[list[T]], U], patience: float = 1
    ) -> tuple[K, U]:
        """Like `agree`, but `local` gives a pair. Its first item is not sent, and comes back beside the verdict."""
        raised: BaseException | None = None
        mine: Any
        if self.size == 1:
            kept, mine = local()
            return kept, decide([mine])
        try:
            kept, mine = local()
        except BaseException as error:
            raised, mine = error, self._failure(what, error)
        self._round, self.abstained = self._round + 1, False
        try:
            if self.rank:
                self.store.set(f"{self._round}/{self.rank}", self._pack(mine if raised else (what, mine)))
                self._await(self._has_verdict, self.timeout_s * patience + 1)
                verdict = self._settle(_Failure(self._late(what, "the leader, rank 0,")))  # unless it has answered
            else:
                try:
                    verdict = mine if raised else decide(self._gather(what, mine))
                except BaseException as error:
                    raised = error  # one of ours says itself which rank it is from, or is about all of them
                    verdict = _Failure(error) if isinstance(error, RefitError) else self._failure(what, error)
                verdict = self._settle(verdict)
        except RuntimeError as error:  # torch's errors, when the process with the store has gone
            raise StoreError(f"{what}: lost contact with the other ranks: {error}") from raised or error
        if not isinstance(verdict, _Failure):
            self._met = True
            self._tidy()
            return kept, verdict
        self.abstained = verdict.abstained
        self._missed |= isinstance(verdict.error, DeadlineError)
        if raised is not None and not isinstance(raised, RefitError):
            raise raised
        raise verdict.error from raised

    def each(self, what: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and give each its own result, which is not sent. If one raises, all do."""
        return work() if self.size == 1 else self.agree_and_keep(what, lambda: (work(), None), list)[0]

    def leader(self, what: str, work: Callable[[], T], patience: float = 1) -> T:
        """Run `work` on rank 0 once every rank has arrived. All get its result, or all raise."""
        return self.agree(what, lambda: None, lambda _: work(), patience)

    def gather(self, what: str, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.agree(what, lambda: value, list)

    def abstain(self, error: RefitError) -> None:
        """Answer the next `agree` with `error`, and do not wait for the others."""
        if self.size > 1:
            self._round += 1
            with contextlib.suppress(RuntimeError):
                self._settle(_Failure(self._failure("", error).error, abstained=True))
                self.store.set(f"{self._round}/{self.rank}", pickle.dumps(self._failure("", error)))

    def _failure(self, what: str, error: BaseException) -> "_Failure":
        """This rank's error, as the others are told it."""
        if not isinstance(error, RefitError):
            return _Failure(RefitError(f"{what}: rank {self.rank} raised {type(error).__name__}: {error}"))
        told = type(error)(f"{error} (on rank {self.rank})")
        vars(told).update(vars(error))
        return _Failure(told)

    def _gather(self, what: str, mine: T) -> list[T]:
        keys = [f"{self._round}/{rank}" for rank in range(1, self.size)]
        if not self._await(lambda: self.store.check(keys) or self._has_verdict(), self.timeout_s):
            late = [rank for rank, key in enumerate(keys, 1) if not self.store.check([key])]
            if late:
                raise self._late(what, f"rank(s) {late} of {self.size}")
        if self._has_verdict():  # a rank has given up, or abstained
            raise pickle.loads(self.store.get(f"{self._round}/verdict")).error
        answers = [(what, mine), *(self._unpack(self.store.get(key)) for key in keys)]
        for answer in answers:
            if isinstance(answer, _Failure):
                raise answer.error
        for rank, (theirs, _) in enumerate(answers):
            if theirs != what:
                raise ConfigError(f"{what}: rank {rank} is in {theirs} instead. Every rank must make the same calls.")
        return [value for _, value in answers]

    def _has_verdict(self) -> bool:
        return self.store.check([f"{self._round}/verdict"])

    def _settle(self, proposal: Any) -> Any:
        """The first verdict written stands, so a rank that gives up and a leader that is late cannot disagree."""
        return self._unpack(self.store.compare_set(f"{self._round}/verdict", "", self._pack(proposal)))

    def _pack(self, value: Any) -> bytes:
        data, parts = pickle.dumps(value), _Parts()
        if len(data) <= _VALUE_BYTES:
            return data
        for start in range(0, len(data), _VALUE_BYTES):
            parts.append(key := f"{self._round}/{self.rank}/{start}")
            self._parts.append((self._round, key))
            self.store.set(key, data[start : start + _VALUE_BYTES])
        return pickle.dumps(parts)

    def _unpack(self, data: bytes) -> Any:
        value = pickle.loads(data)
        return pickle.loads(b"".join(map(self.store.get, value))) if isinstance(value, _Parts) else value

    def _late(self, what: str, who: str) -> DeadlineError:
        return DeadlineError(
            f"{what}: {who} did not answer within {self.timeout_s:g} s (timeout_s). Every rank must make the same "
            "calls; a rank that acts by itself passes group=refit.ALONE."
        )

    @staticmethod
    def _await(ready: Callable[[], bool], timeout_s: float) -> bool:
        # Polling, because a blocking wait holds the store's one connection against the host's other threads.
        start = time.monotonic()
        while not ready():
            if (waited := time.monotonic() - start) > timeout_s:
                return False
            time.sleep(min(max(waited / 10, 1e-4), 0.02))
        return True

    def _tidy(self) -> None:
        """Every rank took part in this round, so none needs an earlier one's keys."""
        with contextlib.suppress(RuntimeError):
            for past in range(self._tidied + 1, self._round):
                self.store.delete_key(f"{past}/{self.rank or 'verdict'}")
            while self._parts and self._parts[0][0] < self._round:
                self.store.delete_key(self._parts.pop(0)[1])
        self._tidied = self._round - 1

    def bulk(self) -> Any:
        """A gloo group of our own, for tensors. Every rank calls this together."""
        from torch.distributed import ProcessGroupGloo

        store = self.channel(f"bulk{self._round}").store  # a rank that missed an earlier call still meets the others
        return ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=self.timeout_s))


class _Parts(list[str]):
    """The keys of a large value's pieces."""


class _Failure(NamedTuple):
    error: RefitError
    abstained: bool = False


ALONE = Group(None, 0, 1)
