from tests.tuning.conftest import entries  # noqa: F401
