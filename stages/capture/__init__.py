"""The capture stage: from weights as a trainer holds them to shards of checkpoint tensors."""

from refit.stages.capture.default import Capture

__all__ = ["Capture"]
