"""Staging buffers, and the process on each node that writes them out.

| Module | Runs in | Holds |
|---|---|---|
| `buffers`, `spawn`, `client` | A rank | Its staging buffers, the agent's start, and the connection to it |
| `server`, `shelf`, `saves` | The agent | Its threads, and the saves that it holds |
| `securing` | The agent | Sealing parts, checking replicas, and writing both under `local_dir` |
| `orphan` | The agent | Its life after a crash, in which it lends to a restart |
| `rescue`, `rescue_plan`, `rescue_marks` | The agent | Committing a dead job's saves, with the other agents |
| `protocol` | Both | The messages |
| `admin` | A restarted job, `ckptio doctor` | Requests to the agents of other jobs |
| `segments` | A rank, `ckptio doctor` | Freeing the shared memory of killed streaming datasets |
"""
