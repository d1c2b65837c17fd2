from tests.cli.conftest import cli
from tests.core.conftest import url
from tests.data.conftest import alone_with_streaming

__all__ = ["alone_with_streaming", "cli", "url"]
