"""The capture stage: from weights as a trainer holds them to shards of checkpoint tensors."""

from refit.stages.capture.default import Capture
from refit.stages.capture.fp8 import Fp8Capture
from refit.stages.capture.megatron import MegatronCapture

__all__ = ["Capture", "Fp8Capture", "MegatronCapture"]
