"""Runs the table of layouts on two ranks, which on a GPU share one card and talk through NCCL."""

import subprocess
import sys

from support.programs import BIN, launcher_for

# Each layout opens and closes its communicators, which is mostly waiting. So the test cases run side by side.
SHARDS = 4

if __name__ == "__main__":
    command = [*launcher_for(2), BIN / "test_train", "--durations=yes", "--colour-mode=none", f"--shard-count={SHARDS}"]
    jobs = [subprocess.Popen([*command, f"--shard-index={index}"]) for index in range(SHARDS)]
    statuses = [job.wait() for job in jobs]
    sys.exit(int(any(statuses)))
