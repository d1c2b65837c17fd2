"""Staging buffers, and the process on each node that writes them out.

| Module | Runs in | Holds |
|---|---|---|
| `buffers`, `client` | A rank | Its staging buffers, and its connection to the agent |
| `server`, `shelf`, `saves` | The agent | Its threads, and the saves that it holds |
| `securing` | The agent | Sealing parts, checking replicas, and writing both under `local_dir` |
| `orphan`, `rescue`, `rescue_plan` | The agent | After a crash: lending to a restart, or committing by itself |
| `protocol` | Both | The messages |
| `admin` | A restarted job, `ckptio doctor` | Requests to the agents of other jobs |
| `segments` | A rank, `ckptio doctor` | Freeing the shared memory of killed streaming datasets |
"""
