"""The arguments that `follow` and `annotate` share."""

import os
from collections.abc import Mapping
from typing import Any

from ckptio.config import Config
from ckptio.errors import ConfigError
from ckptio.store.run import Run


def checked_run(
    url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, timeout: float
) -> Run:
    """The run at `url`. A follower would take the error for a file for a passing fault, and wait."""
    config = Config.of({"url": url, "storage_options": storage_options, "timeout": timeout})
    run = Run(config.url, config.storage_options, config.timeout)
    if os.path.isfile(run.url):
        raise ConfigError(f"{run.url} is a file. Give the run's folder, which in a YAML file is `url`.")
    return run
