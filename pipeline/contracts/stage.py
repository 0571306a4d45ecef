"""The stage contract."""

import copy
from typing import Self

from refit.pipeline.contracts.context import Context


class Stage:
    """A node of the graph. Its constructor's arguments are its configuration, and `__call__` does its work.

    The parameters of `__call__` are its input ports and the return value is its output; their annotations are the
    ports' types. A stage that takes single chunks is called from several threads at once, and must not keep a
    chunk's bits after it returns. What it returns is no longer its own to change.
    """

    context: Context  # on a copy made by `with_context`

    def bind(self, context: Context) -> Self:
        """The object that one publisher or subscriber will call.

        A stage with connections or state of its own starts from `self.with_context(context)`, so that the graph that
        holds it can be used again.
        """
        return self

    def with_context(self, context: Context) -> Self:
        """A shallow copy of this stage, whose `context` is set."""
        bound = copy.copy(self)
        bound.context = context
        return bound

    def close(self) -> None:
        """Release what `bind` acquired."""

    def __repr__(self) -> str:
        shown = {key: value for key, value in vars(self).items() if not key.startswith("_") and key != "context"}
        arguments = ", ".join(f"{key}={value!r}" for key, value in shown.items())
        return f"{type(self).__name__}({arguments})"
