from tests.cli.conftest import cli
from tests.store.faults.conftest import folder, short_grace, url

__all__ = ["cli", "folder", "short_grace", "url"]
