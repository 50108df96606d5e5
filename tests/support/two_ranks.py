"""Runs the table of layouts on two ranks, which on a GPU share one card and talk through NCCL."""

import os

from support.programs import BIN, launcher_for

if __name__ == "__main__":
    command = [*launcher_for(2), str(BIN / "test_train"), "--durations", "yes", "--colour-mode", "none"]
    os.execvp(command[0], command)
