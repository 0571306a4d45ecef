"""The index stage: the manifest, and the log entry that commits it."""

from refit.pipeline.contracts.publishing import Indexer


class LogIndex(Indexer):
    """A numbered log beside the versions, under `uri`. It is in the control plane if no `uri` can commit."""
