"""Versions recorded on a ModelExpress server, so that its generators can install what we publish."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Self

from refit.pipeline.errors import ConfigError
from refit.pipeline.history.format import Draft, Entry
from refit.pipeline.stage import Context, Reserved
from refit.stages.announce.poll import PollAnnounce

if TYPE_CHECKING:
    from refit.stages.backends.control.modelexpress import Recorder


class ModelExpressAnnounce(PollAnnounce):
    """A version's name is its id there. If an orchestrator has made the record, its URI and format are followed.

    That service has no watch and no acknowledgements, so generators poll the store and `publisher.wait` is refused.
    """

    _recorder: "Recorder"

    def __init__(self, model: str | None = None, interval_s: float = 0.1) -> None:
        super().__init__(interval_s)
        self.model = model

    def bind(self, context: Context) -> Self:
        from refit.stages.backends.control.modelexpress import Recorder  # so that polling does not load gRPC

        if context.control is None:
            raise ConfigError("announce=modelexpress needs control.address=HOST:PORT, the address of its server.")
        if context.role == "publisher" and not context.store.uri.startswith("s3://"):
            raise ConfigError(f"ModelExpress reads only from S3, and uri is {context.store.uri}. Give uri=s3://...")
        bound = self.with_context(context)
        bound._recorder = Recorder(context, self.model)
        return bound

    def reserved(self, draft: Draft) -> Reserved | None:
        if (draft.encoding, draft.checksum) != ("xor_zstd", "adler32") and draft.encoding != "raw":
            raise ConfigError(
                f"ModelExpress cannot read the encoding {draft.encoding} with the checksum {draft.checksum}. "
                "Use announce=modelexpress with graph=xor_delta or graph=full."
            )
        return self._recorder.reserved(draft.version, draft.base)

    def __call__(self, entry: Entry) -> None:
        self._recorder.record(entry)

    def lease(self, entry: Entry) -> AbstractContextManager[object]:
        return self._recorder.registry.lease(entry.version)

    def release(self, below: int) -> None:
        self._recorder.release(below)

    def close(self) -> None:
        if hasattr(self, "_recorder"):
            self._recorder.close()
