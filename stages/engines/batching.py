"""A transformers generator that runs continuous batching."""

import secrets
from contextlib import ExitStack
from typing import Any

from refit.pipeline.errors import ConfigError
from refit.pipeline.stage import Change
from refit.stages.engines.module import TensorEngine


class ContinuousBatching(TensorEngine):
    """Installs between two steps of a `ContinuousBatchingManager`. Requests in flight go on, with the KV they have.

    With `flush`, no later request reuses KV that older weights computed.
    """

    def __init__(self, manager: Any, flush: bool = True) -> None:
        if not hasattr(manager, "pause"):
            raise ConfigError(
                f"This {type(manager).__name__} has no pause(). Continuous batching is tested with transformers 5.19: "
                "pip install -U transformers"
            )
        super().__init__(manager.model)
        self.manager, self.flush = manager, flush
        self._held, self._is_held = ExitStack(), False

    def pause(self) -> None:
        if not self._is_held and self.manager.is_running():  # an engine that is out of service is still held
            self._held.enter_context(self.manager.pause())
            self._is_held = True

    def refresh(self, change: Change) -> None:
        super().refresh(change)
        if self.flush and change.names and self.manager.batch_processor is not None:
            _forget_prefixes(self.manager.batch_processor.cache)

    def resume(self) -> None:
        self._is_held = False
        self._held.close()


def _forget_prefixes(cache: Any) -> None:
    """Drop the idle blocks, and give those in use hashes that no prompt has.

    A block's hash derives from its parent's, so whatever a running request adds later cannot be matched either.
    """
    if not cache.use_prefix_sharing:
        return
    cache.evict_cached_blocks()
    for allocator in cache.cache_allocators.values():
        ledger = allocator.ledger
        blocks = {*ledger.block_to_hash, *(table[0] for table in allocator.block_table.values() if table)}
        ledger.hash_to_block.clear()
        for block in blocks:
            ledger.register_new_hash(block, secrets.randbits(63))
