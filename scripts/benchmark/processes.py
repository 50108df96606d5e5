"""Starts processes on their own cores, and waits for them."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.005


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_memory_bytes: int  # the largest resident set of any process or descendant
    line_seconds: list[float]  # when each line of the watched file appeared


def core_shares(parts: int) -> list[list[int]]:
    """Deals out this process's physical cores, naming each by one of its hardware threads."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    cores = list(by_core.values())
    if parts > len(cores):
        return [cores] * parts
    each = len(cores) // parts
    return [cores[part * each : (part + 1) * each] for part in range(parts)]


def python_command(
    module: str, *arguments: object, rank: int = 0, ranks: int = 1, settings: Sequence[str] = ()
) -> list[str]:
    """Runs a module of this package on a rank's share of the cores, with `settings` in its environment."""
    cores = core_shares(ranks)[rank]
    threads = max(1, len(core_shares(1)[0]) // ranks)
    common = [f"{library}_NUM_THREADS={threads}" for library in ("OMP", "MKL", "RAYON")]
    common += ["GLOO_SOCKET_IFNAME=lo", "HF_HUB_OFFLINE=1", f"PATH={sys.prefix}/bin:{os.environ['PATH']}"]
    binding = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    return ["env", *common, *settings, *binding, sys.executable, "-m", f"benchmark.{module}", *map(str, arguments)]


def run_together(commands: list[list[str]], log: Path, watched: Path | None = None) -> Finished:
    """Waits for all of them. If one fails the others are ended, since they would wait for it."""
    running: list[subprocess.Popen[bytes]] = []
    line_seconds: list[float] = []
    peak, start = 0, time.perf_counter()
    with log.open("w") as file:
        try:
            for command in commands:
                running.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file))
            while running:
                time.sleep(POLL_SECONDS)
                for process in list(running):
                    ended, status, usage = os.wait4(process.pid, os.WNOHANG)
                    if ended:
                        running.remove(process)
                        process.returncode = os.waitstatus_to_exitcode(status)
                        peak = max(peak, usage.ru_maxrss * 1024)
                    if process.returncode:
                        raise RunFailed(f"exit status {process.returncode}\n{log.read_text(errors='replace')[-2000:]}")
                if watched and watched.exists():
                    lines = watched.read_bytes().count(b"\n")
                    line_seconds += [time.perf_counter() - start] * (lines - len(line_seconds))
        except OSError as error:
            raise RunFailed(str(error)) from error
        finally:
            for process in running:
                process.terminate()
                process.wait()
    return Finished(time.perf_counter() - start, peak, line_seconds)
