import pytest

pytest.register_assert_rewrite("tests.gate.soundness")
