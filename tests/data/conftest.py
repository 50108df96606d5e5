import json

import pytest
import yaml
from support.programs import trainer


@pytest.fixture
def run_preview(tmp_path):
    """Runs `trainer preview` in tmp_path on a small new model, with the keywords as the data section."""

    def run(train, *flags, tokenizer=None, vocabulary=None, status=0, **data):
        model = {"family": "llama", "layers": 1, "hidden": 8, "heads": 1, "context": 1 << 20}
        model |= {"tokenizer": tokenizer and str(tokenizer), "vocabulary": vocabulary}
        config = {"model": model, "data": {"train": train, "shuffle": False, **data}, "output": "run"}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        return trainer("preview", "--config", "run.yaml", *flags, cwd=tmp_path, status=status)

    return run


@pytest.fixture
def sequences(run_preview):
    def read(train, *flags, **options):
        return json.loads(run_preview(train, "--json", "--count", 100000, *flags, **options).stdout)["sequences"]

    return read


@pytest.fixture
def examples(sequences):
    """Each document's tokens and targets."""

    def read(train, **options):
        options = {"packing": "documents", "sequence_length": 1 << 20, **options}
        found = []
        for sequence in sequences(train, **options):
            starts = sequence["starts"]
            spans = [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]
            found += [(sequence["tokens"][span], sequence["targets"][span]) for span in spans]
        return found

    return read


@pytest.fixture
def refusal(run_preview):
    return lambda train, **options: run_preview(train, status=2, **options).stderr
