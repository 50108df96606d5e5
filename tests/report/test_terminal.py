"""What a run says on a terminal, and in a log file."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

import pytest
from hub.mock_hub import MockHub
from report.text_runs import AWKWARD, text_config
from support.experiments import make_model, train
from support.programs import BIN, ON_GPU, launcher_for

COLUMNS = 90
STATUS = re.compile(r"\x1b\[\?7l(.*?)\x1b\[\?7h")
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def on_terminal(*command, log=None, **variables):
    """All that reaches a terminal which is the command's standard output and, without a `log`, its standard error."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, COLUMNS, 0, 0))
    streams = dict(stdin=subprocess.DEVNULL, stdout=theirs, stderr=log or theirs)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"} | variables, **streams) as process:
        os.close(theirs)
        seen = b""
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 65536):
                seen += piece
    os.close(ours)
    assert process.returncode == 0, seen
    return seen.decode()


def screen_after(output):
    """The lines that are left on an endless screen. It knows only the codes that a status line may use."""
    lines, row, column = [""], 0, 0
    for piece in re.findall(r"\x1b\[K|\x1b\[A|\x1b\[\?7[lh]|.", output, re.DOTALL):
        if piece in "\r\n":
            row, column = (row + 1, column) if piece == "\n" else (row, 0)
            lines += [""] * (row + 1 - len(lines))
        elif piece == "\x1b[K":
            lines[row] = lines[row][:column]
        elif piece == "\x1b[A":
            row -= 1
        elif len(piece) == 1:
            assert not CONTROL.match(piece)
            lines[row] = lines[row][:column] + piece + lines[row][column + 1 :]
            column += 1
    return lines


def outline(lines):
    return [re.sub(r"[\d.,]+", "N", line)[:16] for line in lines if line and "left" not in line]


@pytest.mark.parametrize("starter", ["alone", "mpirun", "launch"])
def test_a_terminal_gets_a_bar_and_is_left_with_the_lines_of_a_log(tmp_path, starter):
    if ON_GPU and starter == "launch":
        pytest.skip("two ranks need two GPUs")
    command = {
        "alone": [BIN / "trainer"],
        "mpirun": [*launcher_for(2), BIN / "trainer"],
        "launch": [BIN / "trainer", "launch", "--ranks", "2"],
    }[starter] + ["--config", text_config(tmp_path)]
    output = on_terminal(*command)
    bars = STATUS.findall(output)
    assert all(len(bar) < COLUMNS for bar in bars)
    assert {"Tokenizing", "Loading"} <= {bar.partition(" ")[0] for bar in bars}
    assert any(re.fullmatch(r"step 6/6 █+  loss \S+  \S+ tok/s  \S+ (.FLOP/s|MFU)  \S+ .iB", bar) for bar in bars)

    with (tmp_path / "log").open("w") as log:
        assert on_terminal(*command, "--set", f"output={tmp_path}/logged", log=log) == ""
    logged = (tmp_path / "log").read_bytes().decode()
    assert not CONTROL.search(logged)
    assert logged.count("step 6/6") == 1
    assert outline(screen_after(output)) == outline(logged.split("\n"))


def test_a_dumb_terminal_gets_no_bar(tmp_path):
    assert "\x1b" not in on_terminal(BIN / "trainer", "--config", text_config(tmp_path), TERM="dumb")


def test_a_download_has_a_bar(tmp_path):
    hub = MockHub()
    files = make_model(tmp_path / "base", "gptj", vocab_size=257, max_position_embeddings=48).iterdir()
    hub.publish("owner/base", {path.name: path.read_bytes() for path in files})
    config = text_config(tmp_path, model={"path": "owner/base", "tokenizer": "bytes"})
    variables = dict(HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path / "hub"), no_proxy="127.0.0.1")
    try:
        output = on_terminal(BIN / "trainer", "--config", config, **variables)
    finally:
        hub.stop()
    assert any(re.match(r"Downloading ─+  0% of \S+ KiB", bar) for bar in STATUS.findall(output))
    assert not [line for line in screen_after(output) if "─" in line]


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_last_lines_are_commands_that_work(tmp_path, lora):
    output = '-it\'s a $run; "x"'
    config = text_config(tmp_path, output=output, lora=lora, report={"prompts": [AWKWARD]})
    log = train(config, cwd=tmp_path).stderr
    commands = re.findall(r"^  \w+ it: +(trainer .*)$", log, re.MULTILINE)
    assert len(commands) == (2 if lora else 1)
    script = " && ".join(commands)
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": f"{BIN}:/usr/bin:/bin"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(AWKWARD.encode())
    assert (tmp_path / output / "merged/config.json").exists() == bool(lora)
