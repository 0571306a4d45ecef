from tests.pipeline.memory.conftest import device, interpreted, untried

__all__ = ["device", "interpreted", "untried"]
