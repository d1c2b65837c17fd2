from tests.cli.conftest import cli
from tests.core.conftest import url

__all__ = ["cli", "url"]
