"""`make demo`: train, kill, start the same command again, and compare with a run that was never killed."""

import os
import subprocess
import sys
import tempfile

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
KILL_AT = 37


def train(runs, name, *arguments):
    """Show ckptio's lines about storage, and return the result, or all the output if the run failed."""
    command = [*TORCHRUN, "--nproc-per-node", "2", "-m", "resume.transformer", *arguments]
    env = {**os.environ, "RUNS": runs, "RUN_NAME": name, "OMP_NUM_THREADS": "1"}
    lines = []
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        for line in job.stdout:
            lines.append(line)
            if line.startswith(("ckptio:", "step ")) and "Kept step" not in line:
                print("   ", line, end="", flush=True)
    results = [line.strip() for line in lines if line.startswith("step ")]
    return results[0] if results else "".join(lines)


def main():
    with tempfile.TemporaryDirectory(prefix="ckptio-demo-") as runs:
        print("1. A transformer trains on Python's standard library, with FSDP2 on 2 ranks.", flush=True)
        expected = train(runs, "whole")
        print(f"\n2. The same run again, killed with SIGKILL at step {KILL_AT}.", flush=True)
        killed = train(runs, "killed", "--kill-at", str(KILL_AT))
        print("\n3. It is started again, and resumes by itself.", flush=True)
        resumed = train(runs, "killed")
        print("\n$ ckptio ls", flush=True)
        subprocess.run([sys.executable, "-m", "ckptio", "ls", f"{runs}/killed"], check=True)
    if "SIGKILL" not in killed:
        sys.exit(f"The second run should have died of SIGKILL:\n{killed}")
    if resumed != expected or not resumed.startswith("step "):
        sys.exit(f"The runs differ.\nUninterrupted: {expected}\nResumed: {resumed}")
    print("\nThe resumed run's final weights equal the uninterrupted run's, bit for bit.")


if __name__ == "__main__":
    main()
