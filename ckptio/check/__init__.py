"""`ckptio check-resume`: run a user's command with and without a restart, and compare.

The command is *launched* two or three times:

    straight    starts where the real run would, saves to a scratch folder after a few steps, and trains on
    restart     resumes that checkpoint, and trains the same steps
    repeat      does as the restart, to show what differs between any two launches

In the process of `ckptio check-resume`, which has no torch:

    procedure.py    the launches in their order
    launch.py       runs the command once; processes.py ends all that it has started
    verdict.py      what the traces prove; comparison.py aligns them, and faults.py has a rule for each fault

In each rank of the command:

    probe.py        takes over a `Checkpointer`'s resumes and saves
    recorder.py     counts the steps, and writes the *trace*: a *moment* for each update and each call to save
    digests.py      reduces tensors and entries to digests
    variables.py    looks at what the script keeps outside `state`

The two sides share only the files that trace.py describes.
"""

import os

CHECK_VARIABLE = "CKPTIO_CHECK_RESUME"
"""The environment variable that names the folder of the launch. While it is set, nothing is saved to a real run."""


def is_being_checked() -> bool:
    """Whether `ckptio check-resume` runs this process. A trainer's own saver must then spare the real job's files."""
    return bool(os.environ.get(CHECK_VARIABLE))
