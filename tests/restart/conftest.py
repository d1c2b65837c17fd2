from tests.core.conftest import url  # noqa: F401
