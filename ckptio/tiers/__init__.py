"""Where a save lives before it is committed: in its node's memory, in a partner node's, and under `local_dir`.

| Module | Holds |
|---|---|
| `parts` | One rank's part of a save, with all that it takes to load or to commit it |
| `disk` | Parts as files under `local_dir` |
| `choice` | Which saves of a dead job are whole, and newer than the storage's checkpoints |
| `snapshot` | Reading a save from copies of its parts, and writing it to the storage |
"""
