"""The encode stage: a delta as bytes, and back."""

from refit.stages.encode.planes import PlanesEncode
from refit.stages.encode.tensor_bytes import RawEncode, XorZstdEncode

__all__ = ["PlanesEncode", "RawEncode", "XorZstdEncode"]
