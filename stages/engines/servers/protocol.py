"""What the driver of a server and the plug-ins in its ranks must agree on: the requests, and what comes back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from refit.pipeline import errors
from refit.pipeline.errors import RefitError

PROTOCOL = 2  # the version of the requests that the driver sends to the ranks
ACTION = "refit:"  # marks a request to SGLang's weight checker as ours


def describe(error: BaseException) -> dict[str, str]:
    """An error as a rank sends it."""
    kind = next((cls.__name__ for cls in type(error).__mro__ if getattr(errors, cls.__name__, None) is cls), None)
    return {"kind": kind or "RefitError", "message": str(error) if kind else f"{type(error).__name__}: {error}"}


class ServerStatus:
    """The answers of all of a server's ranks to one request, in every data-parallel replica.

    It claims nothing that is not true of them all. `ServerRank.answer` says what each field means.
    """

    def __init__(self, answers: Sequence[Mapping[str, Any]]) -> None:
        self.answers = answers

    def any(self, field: str) -> bool:
        return any(answer[field] for answer in self.answers)

    def all(self, field: str) -> bool:
        return all(answer[field] for answer in self.answers)

    def common(self, field: str) -> Any:
        """The value that every rank gave, or None if they differ."""
        first = self.answers[0][field]
        return first if all(answer[field] == first for answer in self.answers) else None

    def given(self, field: str) -> list[Any]:
        return [answer[field] for answer in self.answers if answer[field]]

    def raise_for(self, field: str) -> None:
        """Raise the first error that a rank reported in `field`, naming the replicas that had it."""
        if not (failures := self.given(field)):
            return
        replicas = _replicas(answer for answer in self.answers if answer[field] == failures[0])
        where = f"{'Replicas' if len(replicas) > 1 else 'Replica'} {', '.join(map(str, replicas))}: "
        kind = getattr(errors, failures[0]["kind"], RefitError)
        if not (isinstance(kind, type) and issubclass(kind, RefitError)):
            kind = RefitError
        raise kind((where if len(_replicas(self.answers)) > 1 else "") + failures[0]["message"])


def _replicas(answers: Iterable[Mapping[str, Any]]) -> list[int]:
    return sorted({answer.get("replica", 0) for answer in answers})
