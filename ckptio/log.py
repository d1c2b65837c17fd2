"""The `ckptio` logger, and the wording of figures in its lines."""

import logging
import sys

log = logging.getLogger("ckptio")


class _Fallback(logging.Handler):
    """Prints to stderr for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.root.handlers):
            sys.stderr.write(f"ckptio: {record.getMessage()}\n")


log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
