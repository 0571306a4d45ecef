"""The stage contract."""

from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from refit.pipeline.contracts.context import Context


class Stage:
    """A node of the graph. Its constructor's arguments are its configuration, and `__call__` does its work.

    The parameters of `__call__` are its input ports and the return value is its output; their annotations are the
    ports' types. A stage that takes single chunks is called from several threads at once, and must not keep a
    chunk's bits after it returns. What it returns is no longer its own to change.
    """

    def bind(self, context: "Context") -> Self:
        """The object that one publisher or subscriber will call. A stage with connections or state returns a copy."""
        return self

    def close(self) -> None:
        """Release what `bind` acquired."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in vars(self).items() if not key.startswith("_"))
        return f"{type(self).__name__}({arguments})"
