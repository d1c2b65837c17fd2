"""The soak: training jobs meet faults at random instants, and each restart is checked against the promises.

The tests run a few rounds of it, and `python -m benchmarks.soak` a thousand.

| Module | Holds |
|---|---|
| `runs` | A run whose jobs meet one fault after another. Start here |
| `faults` | The faults that a job trains through, and those that end it |
| `cluster` | The hosts, the storage and the job that they act on |
| `training` | What the ranks do |
| `storage` | A storage with outages |
| `journal` | What the ranks did and met, in order |
| `promises` | What a restart must resume, given the journal |
| `inspection` | Checks of the commits, and of what is left behind |
| `flips` | Flipped bits in committed checkpoints |
"""


class BrokenPromise(Exception):
    """A wrong state was loaded, a save was lost, training stopped, or something was left behind."""
