"""The capture stage: from weights as a trainer holds them to shards of checkpoint tensors."""

from refit.stages.capture.adapter import AdapterCapture
from refit.stages.capture.default import Capture
from refit.stages.capture.megatron import MegatronCapture, MegatronFp8Capture, MegatronQuantizedCapture
from refit.stages.capture.quantized import Fp8Capture, QuantizedCapture

__all__ = [
    "AdapterCapture",
    "Capture",
    "Fp8Capture",
    "MegatronCapture",
    "MegatronFp8Capture",
    "MegatronQuantizedCapture",
    "QuantizedCapture",
]
