"""What a private run takes from its data, and that it tells nothing of it."""

import json
import os
import re
import shutil
import stat

import pytest
import torch
from support.experiments import LENGTH, load_model, make_model, mean_loss, read_metrics, train
from support.private_runs import RECORDS, ledger, make_records, private_config, write_rows
from support.programs import launcher_for, trainer
from support.reruns import contents, settings, weights

SECRET = "Wombat-7741"
TEXT_MODEL = {"vocabulary": None}
NO_NOISE = {"epsilon": None, "noise_multiplier": 1e-9}
PLAIN_SGD = {"name": "sgd", "schedule": "constant"}


def preview(config, *flags):
    return json.loads(trainer("preview", "--config", config, "--json", "--count", 1000, *flags).stdout)


def test_a_row_is_one_record_that_is_cut_but_never_joined_or_split(tmp_path):
    rows = [[1, 2], [3], [], list(range(1, 3 * LENGTH)), [4, 5]]
    shown = preview(private_config(tmp_path, [{"input_ids": ids} for ids in rows]))
    assert [(record["tokens"], record["starts"]) for record in shown["sequences"]] == [
        (ids[:LENGTH], [0]) for ids in rows if ids
    ]


def test_a_step_on_all_records_is_the_mean_of_their_own_mean_losses(tmp_path):
    make_model(tmp_path / "base", "gpt2")
    rows = [*make_records(4), {"input_ids": [7]}, {"input_ids": list(range(1, 40))}]
    config = private_config(
        tmp_path,
        rows,
        train={"steps": 1, "batch_size": 6},
        optimizer=PLAIN_SGD | {"lr": 1},
        privacy=NO_NOISE | {"clip_norm": 1000},
    )
    train(config)
    model = load_model(tmp_path / "base")
    records = [row["input_ids"][:LENGTH] for row in rows if len(row["input_ids"]) > 1]
    (sum(mean_loss(model, [ids]) for ids in records) / 6).backward()
    for trained, start in zip(load_model(tmp_path / "run/model").parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(trained, start - start.grad, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_are_one_secret_poisson_draw(tmp_path, ranks):
    """Each record alone reads one row of the embedding, which moves by the same amount whenever the record is drawn."""
    make_model(tmp_path / "base", "gptj", n_layer=1)
    config = private_config(
        tmp_path,
        [{"input_ids": [token, 0]} for token in range(1, 61)],
        train={"steps": 40, "batch_size": 2, "freeze": ["*"], "unfreeze": ["transformer.wte.weight"]},
        optimizer=PLAIN_SGD | {"lr": 0.1},
        privacy=NO_NOISE | {"clip_norm": 0.01},
    )

    def draws(name):
        train(config, *settings(f"output={tmp_path / name}"), ranks=ranks)
        before, after = (load_model(tmp_path / at).get_input_embeddings().weight for at in ("base", f"{name}/model"))
        counts = (after - before).detach().norm(dim=1)[1:] / (0.1 * 0.01 / 2)
        torch.testing.assert_close(counts, counts.round(), atol=0.02, rtol=0)
        assert len(read_metrics(tmp_path / name, "epsilon")) == ledger(tmp_path / name)["steps"] == 40
        return counts.round()

    first, second = draws("first"), draws("second")
    assert not first.equal(second)
    both = torch.cat([first, second])
    # 160 draws are expected, with a deviation of 12.4. Shuffling would take each record once or twice.
    assert 100 < both.sum() < 225
    assert (both == 0).sum() > 10 and both.max() >= 3


def test_an_empty_batch_is_noised_and_counted(tmp_path):
    """Over a third of these steps draw nothing. The noise dwarfs the gradients, so its variance counts the steps."""
    make_model(tmp_path / "base", "gptj")
    config = private_config(
        tmp_path,
        train={"steps": 50, "batch_size": 1},
        optimizer=PLAIN_SGD | {"lr": 1e-4},
        privacy={"epsilon": None, "noise_multiplier": 10},
    )
    train(config)
    before, after = (
        torch.cat([p.flatten() for p in load_model(tmp_path / at).parameters()]) for at in ("base", "run/model")
    )
    assert (after - before).detach().var() / (1e-4 * 10) ** 2 == pytest.approx(50, rel=0.08)


def test_nothing_but_the_weights_depends_on_the_records(tmp_path):
    """The same command on two data sets that share only their size."""
    short = [{"q": "a", "a": "b"}] * RECORDS
    varied = [{"q": f"{SECRET} " * (i % 3), "a": f"{SECRET}!" * (i % 4)} for i in range(RECORDS)]
    told = []
    for rows in (short, varied):
        config = private_config(
            tmp_path,
            rows,
            model=TEXT_MODEL,
            data={"prompt": "{q}", "completion": "{a}"},
            memory={"limit": "8GiB"},
            checkpoint={"every": 3},
            # The weights stay as they are, and so must all that is made from them.
            optimizer=PLAIN_SGD | {"lr": 0},
            report={"prompts": ["a"], "sample_tokens": 4},
        )
        write_rows(tmp_path / "validation.jsonl", [{"q": "c", "a": "d"}])
        done = train(config, *settings(f"data.validation={tmp_path / 'validation.jsonl'}", "train.eval_every=2"))
        files = {path: content for path, content in contents(tmp_path / "run").items() if path.name != ".lock"}
        told.append({"log": done.stdout + done.stderr} | files)
        assert weights(tmp_path / "run")
        shutil.rmtree(tmp_path / "run")
    assert told[0].keys() == told[1].keys()
    assert [name for name in told[0] if told[0][name] != told[1][name]] == []

    cache = tmp_path / ".cache/trainer/tokens"
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in cache.iterdir()} == {0o700}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", f'{{"text": "fine"}}\n{SECRET}\n'),
        ("a.jsonl", f'{{"text": "fine"}}\n{{"{SECRET}": 1}}\n'),
        ("a.jsonl", f'{{"text": "fine"}}\n{{"input_ids": ["{SECRET}"]}}\n'),
        ("a.jsonl", '{"text": "fine"}\n{"input_ids": [7741]}\n'),
        ("a.csv", f'text\n"fine" {SECRET}\n'),
    ],
)
def test_an_error_names_a_bad_rows_place_and_nothing_in_it(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    config = private_config(tmp_path, model=TEXT_MODEL, data={"train": name})
    message = trainer("prepare", "--config", config, status=2, cwd=tmp_path).stderr.replace(str(tmp_path), "")
    kept = re.search(r"it is in /(\S+),", message)[1]
    assert f"{name}:2 cannot be used" in message and "7741" not in message.replace(kept, "")
    assert "7741" in (tmp_path / kept).read_text()


def test_ranks_with_other_records_say_no_more_than_that(tmp_path):
    config = private_config(tmp_path, data={"train": "train.jsonl"})
    for rank in "01":
        (tmp_path / rank).mkdir()
        write_rows(tmp_path / rank / "train.jsonl", make_records(seed=int(rank)))
    launcher = [*launcher_for(2), "sh", "-c", 'cd "$OMPI_COMM_WORLD_RANK" && exec "$@"', "sh"]
    message = trainer("--config", config, launcher=launcher, cwd=tmp_path, status=2).stderr
    assert "data.train is 40 other records, not 40 records" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.train=book.txt", "has no records to protect; set data.split_text"),
        ("data.train=[train.jsonl, book.txt]", "has no records to protect"),
        ("data.train=[train.jsonl, ./tr*.jsonl]", "train.jsonl more than once"),
        ("data.train=[train.jsonl, link.jsonl]", "link.jsonl more than once"),
        ("data.train=one.jsonl", "has one record"),
        ("data.validation=0.1", "is a fraction of the private records"),
        ("data.validation=[validation.jsonl, ./tr*.jsonl]", "also in the private data.train"),
        ("data.validation=link.jsonl", "also in the private data.train"),
        ("data.validation=copy.jsonl", "is a copy of the private data.train"),
        ("data.cache=run/cache", "would put the private records in the output folder"),
        ("privacy.delta=0.025", "could publish one of the 40 records"),
        ("privacy.noise_multiplier=0.3", "one step costs more than privacy.epsilon"),
        ("train.batch_size=41", "only 40 records"),
        ("train.precision=fp8", "privacy forbids"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(tmp_path, change, message):
    config = private_config(tmp_path)
    (tmp_path / "book.txt").write_text("a\nb\n")
    write_rows(tmp_path / "one.jsonl", make_records(1))
    os.link(tmp_path / "train.jsonl", tmp_path / "link.jsonl")
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "copy.jsonl")
    assert message in train(config, *settings(change), status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "run").exists()


def test_a_validation_row_that_is_a_record_is_refused_in_any_form(tmp_path):
    config = private_config(
        tmp_path, [{"text": f"{SECRET} {i}"} for i in range(RECORDS)], model=TEXT_MODEL, data={"validation": "v.csv"}
    )
    (tmp_path / "v.csv").write_text(f"id,text\n1,public\n2,{SECRET} 7\n3,{SECRET} 9\n")
    for command in ([], ["prepare"], ["eval"]):
        message = trainer(*command, "--config", config, status=2, cwd=tmp_path).stderr
        assert "shares 2 of its 3 rows with the private data.train, the first being number 2" in message
        assert SECRET not in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["preview", "prepare"])
def test_the_owner_hears_how_many_records_are_cut_or_skipped(tmp_path, command):
    rows = [{"q": "q" * LENGTH, "a": "lost"}] * 30 + [{"q": "q", "a": "a" * LENGTH}] * 9 + [{"q": "q", "a": ""}]
    config = private_config(tmp_path, rows, model=TEXT_MODEL, data={"prompt": "{q}", "completion": "{a}"})
    log = trainer(command, "--config", config).stderr
    assert "truncated 39 of 39 records" in log and "leaves 30 with no target" in log
    assert "skipped 1 row with no completion" in log


def test_the_other_commands_keep_to_the_same_rules(tmp_path):
    config = private_config(tmp_path, data={"validation": str(tmp_path / "validation.jsonl")})
    log = trainer("prepare", "--config", config).stderr
    assert "data.train: 40 records, private;" in log
    assert json.loads(trainer("plan", "--config", config, "--json").stdout)["fits"]
    for command in ("plan", "prepare", "eval"):
        assert "fraction" in trainer(command, "--config", config, *settings("data.validation=0.5"), status=2).stderr
    same = settings(f"data.validation={tmp_path / 'train.jsonl'}")
    assert "also in the private" in trainer("eval", "--config", config, *same, status=2).stderr
    (tmp_path / "train.jsonl").unlink()
    assert json.loads(trainer("eval", "--config", config, "--json").stdout)["tokens"] > 0


def test_lines_of_a_text_file_are_records(tmp_path):
    (tmp_path / "notes.txt").write_text("".join(f"note {i}\n\n" for i in range(10)))
    train(
        private_config(tmp_path, model=TEXT_MODEL, data={"train": str(tmp_path / "notes.txt"), "split_text": "lines"})
    )
    assert ledger(tmp_path / "run")["records"] == 10
    assert "one line" in ledger(tmp_path / "run")["unit"]
