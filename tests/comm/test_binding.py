"""Ranks and their GPUs, as the doctor reports them, with a mock driver and a mock of the PCI devices in /sys."""

import json
import os
import re

import pytest
from support.mounts import mounted, needs_mounts
from support.programs import BIN, MPIRUN, ON_GPU, ROOT, trainer

CPUS = sorted(os.sched_getaffinity(0))
DRIVER = {"LD_LIBRARY_PATH": str(BIN.parent / "mock_driver")}
pytestmark = pytest.mark.skipif(ON_GPU, reason="the mock driver opens no GPU")


def examine(topic, *arguments, launcher, **variables):
    """The GPUs then fail to open, which the doctor reports beside the rest."""
    environment = os.environ | DRIVER | variables
    done = trainer("doctor", "--device=cuda", "--json", *arguments, launcher=launcher, env=environment, status=1)
    return [(row["verdict"], row["text"]) for row in json.loads(done.stdout)["findings"] if row["topic"] == topic]


@pytest.fixture
def crossed(tmp_path):
    """Two cores, of which the later is next to GPU 0 and the earlier next to GPU 1: the words before a command."""
    with open(f"/sys/devices/system/cpu/cpu{CPUS[0]}/topology/thread_siblings_list") as siblings:
        if len(CPUS) < 2 or str(CPUS[1]) in re.split(r"\D", siblings.read()):
            pytest.skip("the first two CPUs must be two cores")
    for bus, cpu in (("a", CPUS[1]), ("b", CPUS[0])):
        (tmp_path / f"0000:0{bus}:00.0").mkdir()
        (tmp_path / f"0000:0{bus}:00.0/local_cpulist").write_text(f"{cpu}\n")
    return [*mounted("--bind", tmp_path, "/sys/bus/pci/devices"), "taskset", "-c", f"{CPUS[0]},{CPUS[1]}"]


def cpus_of(findings):
    return [re.search(r"on CPUs ([\d,-]*\d)", text)[1] for _, text in findings]


@needs_mounts
@pytest.mark.parametrize("start", ["launch", "bound by mpirun", "unbound"])
def test_each_rank_is_bound_next_to_its_gpu(crossed, start):
    bound = [word.replace("none", "core") for word in MPIRUN]
    words = {"launch": [], "bound by mpirun": [*bound, "-np", "2"], "unbound": [*MPIRUN, "-np", "2"]}[start]
    findings = examine("cores", *([] if words else ["--ranks=2"]), launcher=[*crossed, *words])
    assert cpus_of(findings) == [str(CPUS[1]), str(CPUS[0])]
    assert all(verdict == "ok" and text.endswith("next to its GPU") for verdict, text in findings)


@needs_mounts
def test_the_launchers_binding_can_be_kept_and_gets_a_warning(crossed):
    findings = examine("cores", "--ranks=2", launcher=crossed, TRAINER_KEEP_BINDING="1")
    assert cpus_of(findings) == [str(CPUS[0]), str(CPUS[1])]
    assert findings[0][0] == "warning"
    assert f"its GPU is next to CPUs {CPUS[1]}" in findings[0][1]


@pytest.mark.parametrize(
    ("variables", "hidden"),
    [
        ("MOCK_GPUS=$OMPI_COMM_WORLD_RANK CUDA_VISIBLE_DEVICES=0", True),  # --gpus-per-task=1, with cgroups
        ("MOCK_GPUS=$OMPI_COMM_WORLD_RANK CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK", False),  # and without
        ("MOCK_GPUS=01 CUDA_VISIBLE_DEVICES=0,1", False),  # --gpus-per-node=2
    ],
)
def test_gpus_that_slurm_hides_from_each_other_are_recognised(variables, hidden):
    findings = examine("device", launcher=[*MPIRUN, "-np", "2", "sh", "-c", f'{variables} exec "$@"', "sh"])
    warnings = [text for verdict, text in findings if verdict == "warning"]
    assert len(warnings) == hidden
    assert all("srun --gpus-per-task=1" in text and "--gpus-per-node" in text for text in warnings)


def test_training_warns_of_hidden_gpus_before_it_opens_them(tmp_path):
    script = 'MOCK_GPUS=$OMPI_COMM_WORLD_RANK CUDA_VISIBLE_DEVICES=0 exec "$@"'
    arguments = ("--config", ROOT / "configs/demo.yaml", "--set=device=cuda", f"--set=output={tmp_path / 'run'}")
    launcher = [*MPIRUN, "-np", "2", "sh", "-c", script, "sh"]
    errors = trainer(*arguments, launcher=launcher, cwd=ROOT, env=os.environ | DRIVER, status=2).stderr
    assert errors.index("cannot see each other's GPUs") < errors.index("needs a GPU")
