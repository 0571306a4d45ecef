"""The transfer stage: getting a version's chunks to the rank that needs them."""

from refit.stages.transfer.store import StoreTransfer

__all__ = ["StoreTransfer"]
