"""The upload stage: one rank's records, put where generators can read them."""

from refit.stages.upload.objects import ObjectsUpload
from refit.stages.upload.safetensors import SafetensorsUpload

__all__ = ["ObjectsUpload", "SafetensorsUpload"]
