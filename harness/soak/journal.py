"""What the ranks did and met, as lines of JSON in the order in which it happened."""

import json
import time
from types import SimpleNamespace


def note(path, event, /, **details):
    """Add an entry, from any process. It is written whole or not at all."""
    line = json.dumps({"time": round(time.time(), 3), "event": event, **details})
    with open(path, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


class Journal:
    """Reads a journal as it grows."""

    def __init__(self, path):
        self.path = path
        self._entries = []
        self._bytes_read = 0
        path.touch()

    def add(self, event, **details):
        """Add an entry, and return a position from which on all entries are later."""
        note(self.path, event, **details)
        return len(self.since(0))

    def since(self, position, event=None):
        """The entries from a position on: all, or those of one event."""
        with open(self.path, "rb") as file:
            file.seek(self._bytes_read)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._bytes_read += len(line) + 1
            self._entries.append(SimpleNamespace(**json.loads(line)))
        return [entry for entry in self._entries[position:] if event in (None, entry.event)]
