"""The examples and links of README.md and docs/, whichever pages there are."""

import json
import re
import shlex
import shutil

import pytest
import yaml
from support.programs import ROOT, trainer
from support.published import offline_hub

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
TINY = {
    "output": "runs/tiny",
    "device": "cpu",
    "model": {"family": "gptj", "layers": 2, "hidden": 16, "heads": 2, "context": 2048},
    "data": {"train": "corpus.jsonl", "validation": 0.1, "sequence_length": 16, "cache": "cache"},
    "train": {"steps": 2},
}
# These start jobs that take seconds, and have tests of their own.
SLOW = ("doctor", "compare", "sweep")


def blocks(*languages):
    return [(page, text) for page in PAGES for kind, text in FENCE.findall(page.read_text()) if kind in languages]


def arguments_in(line):
    """What a line of shell gives the trainer, past any variables and launcher; None if it does not start it."""
    if not re.match(r"(\$ )?(\w+=\S+ )*((mpirun|srun) .*)?(\S*/)?trainer ", line):
        return None
    words = shlex.split(line, comments=True)
    words = words[next(i for i, word in enumerate(words) if word.split("/")[-1] == "trainer") + 1 :]
    words = words[: next((i for i, word in enumerate(words) if re.match(r"\d?>|[|&;]", word)), len(words))]
    return ["train", *words] if words[0].startswith("-") and words[0] not in ("--version", "--help") else words


COMMANDS = [
    pytest.param(arguments, id=f"{page.stem}: {' '.join(arguments)[:60]}")
    for page, text in blocks("sh", "bash", "console")
    for line in text.replace("\\\n", " ").splitlines()
    if (arguments := arguments_in(line.strip()))
]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with tiny stand-ins for what the examples name, and the options to run the trainer there."""
    folder = tmp_path_factory.mktemp("desk")
    options = {"cwd": folder, "env": offline_hub(folder / "hub")}
    shutil.copytree(ROOT / "configs", folder / "configs")
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": f"Line {i}."}) + "\n" for i in range(60)))
    (folder / "held-out.jsonl").write_text('{"prompt": "Line"}\n')
    (folder / "hosts").write_text("localhost slots=64\n")
    (folder / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    (folder / "deepspeed.json").write_text('{"zero_optimization": {"stage": 2}}')
    (folder / "neox.yml").write_text('{"seq_length": 16}')
    trainer("--config=tiny.yaml", **options)
    lora = ["--set=model={family: null, layers: null, hidden: null, heads: null, context: null, path: runs/tiny/model}"]
    trainer("--config=tiny.yaml", *lora, "--set=output=runs/lora", "--set=lora={}", **options)
    template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    (folder / "runs/tiny/model/chat_template.jinja").write_text(template)
    return options


def stand_in(word, before, command):
    if word.startswith("runs/") and before not in ("--to", "--output", "-o"):
        _, run, *rest = re.sub(r"step-\d+", "step-2", word).split("/")
        return "/".join(["runs", "lora" if "lora" in run or "adapter" in rest else "tiny", *rest])
    if before in ("--model", "--tokenizer"):
        return "runs/tiny/model"
    if before == "--config" and not (word.startswith("configs/") and command in ("plan", "check")):
        return "tiny.yaml"
    if command == "import" and before not in ("--train_file", "--validation_file"):
        return "deepspeed.json" if word.endswith(".json") else "neox.yml" if word.endswith(".yml") else word
    return word


@pytest.mark.parametrize("arguments", COMMANDS)
def test_a_command_line(desk, tmp_path, arguments):
    command, *words = arguments
    if command in SLOW:
        # The parser complains of strangers last, and then runs nothing.
        done = trainer(command, "--stranger", *words, status=2, **desk)
        assert "argument was not expected: --stranger;" in done.stderr
        return
    words = [stand_in(word, before, command) for before, word in zip([command, *words], words, strict=False)]
    if command == "launch":
        # What `launch` does not know must be a flag of `train`.
        passed_on = trainer(command, *words, "--dry-run", **desk).stdout.splitlines()
        command, *words = passed_on[passed_on.index("train") :]
    if command == "train":
        words += [f"--set=output={tmp_path / 'run'}", "--set=train.steps=1"]
    trainer(command, *words, **desk)


@pytest.mark.parametrize(("page", "text"), blocks("yaml"), ids=lambda value: getattr(value, "stem", ""))
def test_a_yaml_block_is_a_config_or_a_part_of_one(tmp_path, page, text):
    given = yaml.safe_load(text)
    lacking = {"output": "o", "data.train": "t"} | ({} if "family" in text else {"model.path": "m"})
    if "privacy" in text:
        lacking["privacy.epsilon"] = 1
    base = tmp_path / given.get("extends", "base.yaml")
    shutil.copytree(ROOT / "configs", base.parent, dirs_exist_ok=True)
    if not base.exists():
        base.write_text(yaml.safe_dump(lacking))
    (tmp_path / "example.yaml").write_text(text if "extends" in given else f"extends: base.yaml\n{text}")
    trainer("check", "--config", tmp_path / "example.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_and_flags_in_the_prose_exist(page):
    for command, rest in set(re.findall(r"`trainer ([a-z]+)([^`]*)`", FENCE.sub("", page.read_text()))):
        known = trainer(command, "--help").stdout
        assert [flag for flag in re.findall(r"--[a-z-]+", rest.partition(" -- ")[0]) if flag not in known] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?![a-z]+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_examples_are_found():
    assert {"train", "plan", "generate", "import"} <= {command.values[0][0] for command in COMMANDS}
    assert blocks("yaml")
