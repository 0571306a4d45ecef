import pytest

pytest.register_assert_rewrite("tests.pipeline.launch.contract")
