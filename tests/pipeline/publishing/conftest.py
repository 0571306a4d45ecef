from tests.pipeline.recovery.conftest import any_world, delta_world, world  # noqa: F401
