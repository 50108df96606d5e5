"""The trainer never replaces, moves, removes or opens up what it did not write, and leaves nothing half written."""

import json
import resource
import shutil
import signal
import stat
import subprocess

import pytest
from safetensors.torch import load_file, save_file
from support.experiments import load_model, make_model, read_metrics, train
from support.programs import BIN, run, trainer
from support.reruns import ONE_STEP, checkpoints, contents, settings, tiny_config, wait_until

OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def put(folder, *names):
    """Makes a user's files, and returns what `contents` will say of them."""
    files = {folder / name: f"my {name}".encode() for name in names}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return files


def copied_checkpoint(folder):
    config = tiny_config(folder)
    train(config, *settings(f"output={folder}/first"), *ONE_STEP, status=75)
    shutil.copytree(folder / "first/checkpoints", folder / "run/checkpoints")
    return config


def test_a_config_in_the_output_folder_is_left_as_it_is(tmp_path):
    text = "# Mine.\n" + copied_checkpoint(tmp_path).read_text()
    config = tmp_path / "run/config.yaml"
    config.write_text(text)
    assert "Resuming" in train(config).stderr
    train(config, *settings("train.steps=9"))
    train(config, "--restart")
    trainer("report", tmp_path / "run", "--output", tmp_path / "page.html")
    assert config.read_text() == text and not (tmp_path / "run.old-1/config.yaml").exists()


def test_edits_to_the_recorded_config_are_kept(tmp_path):
    train(tiny_config(tmp_path))
    config = tmp_path / "run/config.yaml"
    text = config.read_text().replace("steps: 7", "steps: 9  # two more")
    config.write_text(text)
    train(config)
    assert config.read_text() == text and len(read_metrics(tmp_path / "run")) == 9


@pytest.mark.parametrize(
    "name",
    ["metrics.jsonl", "report/samples.jsonl", "report/facts.json", ".lock", "checkpoints/step-9/a", "profile.json"],
)
def test_files_beside_a_copied_checkpoint_are_refused_and_kept(tmp_path, name):
    config, theirs = copied_checkpoint(tmp_path), put(tmp_path / "run", name)
    assert "that the trainer did not write" in train(config, "--profile", status=2).stderr
    assert theirs.items() <= contents(tmp_path / "run").items()


def test_a_copy_of_a_run_without_its_record_resumes(tmp_path):
    config = copied_checkpoint(tmp_path)
    shutil.copy(tmp_path / "first/metrics.jsonl", tmp_path / "run")
    train(config)
    assert len(read_metrics(tmp_path / "run")) == 7


def test_restart_moves_the_runs_files_alone_and_every_mode_stays(tmp_path):
    config, output, old = tiny_config(tmp_path), tmp_path / "run", tmp_path / "run.old-1"
    train(config)
    train(config, *settings("train.steps=8"))
    ours = {path.relative_to(output): text for path, text in contents(output).items() if path.name != ".lock"}
    names = ["notes.txt", "data/a.jsonl", "checkpoints/list.txt", "tensorboard/events.out.tfevents.1.host"]
    theirs = put(output, *names, "report/draft.md", "model-step-99/a", ".model.mine.partial", "privacy.json")
    output.chmod(0o700)
    (output / "checkpoints").chmod(0o750)
    train(config, "--restart", cwd=output)
    assert theirs.items() <= contents(output).items()
    assert {path.relative_to(old): text for path, text in contents(old).items()} == ours
    assert [mode(folder / name) for folder in (output, old) for name in ("", "checkpoints")] == [0o700, 0o750] * 2


def test_files_that_are_written_again_keep_their_modes(tmp_path):
    config = tiny_config(tmp_path)
    train(config, *ONE_STEP, status=75)
    paths = [tmp_path / "run" / name for name in ("config.yaml", "run.json", "report.html", "metrics.jsonl")]
    for path in paths:
        path.chmod(0o600)
    train(config)
    assert [mode(path) for path in paths] == [0o600] * 4


def test_an_export_fills_an_empty_folder_without_replacing_it(tmp_path):
    base, out = make_model(tmp_path / "base", "gptj"), tmp_path / "out"
    out.mkdir(0o700)
    before = out.stat().st_ino
    trainer("export", "--from", base, "--to", ".", cwd=out)
    assert (mode(out), out.stat().st_ino) == (0o700, before) and list(out.glob(".*")) == []
    load_model(out)


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"]).returncode != 0, reason="cannot mount"
)
@pytest.mark.parametrize("mounted", ["run", "run/checkpoints"])
def test_restart_and_export_work_on_mount_points(tmp_path, mounted):
    config, disk = tiny_config(tmp_path), tmp_path / "disk"
    for name in (mounted, "disk", "out", "other-disk"):
        (tmp_path / name).mkdir(parents=True)
    script = f'mount --bind disk {mounted} && mount --bind other-disk out && exec "$@"'
    options = dict(launcher=[*OWN_MOUNTS, "sh", "-c", script, "sh"], cwd=tmp_path)
    train(config, **options)
    train(config, "--restart", *settings("train.steps=2"), **options)
    assert sorted(str(path.relative_to(disk)) for path in disk.rglob("step-*")) == (
        ["checkpoints/step-2", "old-1/checkpoints/step-7"] if mounted == "run" else ["old-1/step-7", "step-2"]
    )
    run("trainer", "export", "--from", "run", "--to", "out", **options)
    load_model(tmp_path / "other-disk")


def test_a_keep_that_is_set_holds_after_the_end(tmp_path):
    train(tiny_config(tmp_path, checkpoint={"every": 1, "keep": 5}))
    assert checkpoints(tmp_path / "run") == [f"step-{step}" for step in range(3, 8)]


def test_a_checkpoint_in_which_the_user_keeps_a_file_is_not_pruned(tmp_path):
    config = tiny_config(tmp_path, checkpoint={"every": 1})
    train(config, *ONE_STEP, status=75)
    put(tmp_path / "run/checkpoints/step-1", "scores.txt")
    train(config)
    assert checkpoints(tmp_path / "run") == ["step-1", "step-7"]


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("loss", ["everything", "the weights", "half the weights"])
def test_a_result_that_is_no_longer_whole_is_exported_again(tmp_path, loss, lora):
    config, result = tiny_config(tmp_path, lora=lora), tmp_path / "run" / ("adapter" if lora else "model")
    train(config)
    before, (tensors,) = contents(result), result.glob("*.safetensors")
    if loss == "everything":
        shutil.rmtree(result)
        result.mkdir()
    else:
        before |= put(result, "LICENSE")
        tensors.unlink() if loss == "the weights" else tensors.write_bytes(before[tensors][:-100])
    assert "checkpoints/step-7" in trainer("export", "--from", result.parent, "--to", tmp_path / "out").stderr
    assert "already finished" not in train(config).stderr
    assert contents(result) == before
    assert "already finished" in train(config).stderr


def test_a_limit_on_the_size_of_files_is_a_clear_error(tmp_path):
    config = tiny_config(tmp_path, train={"steps": 1})

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    for every in ("never", "1"):
        log = train(config, *settings(f"checkpoint.every={every}"), status=1, preexec_fn=limit_files).stderr
        assert "ulimit -f" in log.splitlines()[-1] and list(tmp_path.rglob("*.partial")) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_during_an_export_leaves_nothing(tmp_path, number):
    path, out = make_model(tmp_path / "base", "gpt2") / "model.safetensors", tmp_path / "exports/out"
    out.parent.mkdir()
    # The embedding is a hole of 1.5 GB at the end of the file, which takes a while to export.
    tensors, rows = load_file(path), 2**24
    del tensors["transformer.wte.weight"]
    save_file(tensors, path)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    size = len(content) - end
    hole = {"dtype": "F32", "shape": [rows, 24], "data_offsets": [size, size + rows * 96]}
    header = json.dumps(json.loads(content[8:end]) | {"transformer.wte.weight": hole}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + content[end:])
        file.truncate(8 + len(header) + size + rows * 96)
    config = path.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": rows}))

    command = [BIN / "trainer", "export", "--from", path.parent, "--to", out]
    default = dict(preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **default) as process:
        wait_until(lambda: process.poll() is not None or any(out.parent.glob(".*/*.safetensors")))
        process.send_signal(number)
        assert "Stopped by a signal" in process.stderr.read()
    assert process.returncode == -number and list(out.parent.iterdir()) == []
