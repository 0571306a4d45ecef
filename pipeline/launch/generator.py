"""The worker of a fleet: the user's model or engine, and the subscriber that keeps it current."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from refit.pipeline.launch.errors import NotReadyError
from refit.pipeline.launch.rank import Place, apply

if TYPE_CHECKING:
    from refit.pipeline.subscribing.subscriber import Subscriber
    from refit.pipeline.subscribing.transaction import Update


class Generator:
    """`stage` runs in the staging lane; all else in the serving lane, so that a call sees one version throughout."""

    def __init__(
        self, factory: Callable[[Place], Any], subscribe: Callable[[Any, Place], "Subscriber"], place: Place
    ) -> None:
        self._target = factory(place)
        self._subscriber = subscribe(self._target, place)
        self._update: Update | None = None

    def stage(self, version: str | None) -> tuple[bool, str | None]:
        """Whether there is something to install, and the version held meanwhile."""
        self._update = None
        self._update = self._subscriber.stage(version)
        return self._update is not None, self._subscriber.version

    def install(self) -> Any:
        update, self._update = self._update, None
        assert update is not None
        return update.install()

    def serve(self, function: str | Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> tuple[str, Any]:
        version = self._subscriber.version
        if version is None:
            raise NotReadyError("it holds no proven version, so it does not serve. Publish one, then call refit().")
        return version, apply(self._target, function, args, kwargs)

    def close(self) -> None:
        self._subscriber.close()
