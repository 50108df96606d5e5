"""Context parallelism and the chunked MLP, through the commands. layouts_test.cpp has their gradients."""

import json

import pytest
import torch
import yaml
from support.experiments import read_metrics, train
from support.programs import ON_GPU, trainer
from support.reruns import ONE_STEP, settings, tiny_config, unbroken, weights

LLAMA = {"family": "llama", "layers": 8, "hidden": 4096, "heads": 32, "kv_heads": 8, "mlp": 14336, "context": 2**18}


@pytest.fixture
def plan(tmp_path):
    config = {"output": "none", "model": LLAMA | {"vocabulary": 32000}, "data": {"train": "absent.txt"}}
    (tmp_path / "long.yaml").write_text(yaml.safe_dump(config))

    def run(ranks, length, *assignments, status=0):
        flags = ["--ranks", ranks, "--device", "h100", *settings(f"data.sequence_length={length}", *assignments)]
        done = trainer("plan", "--json", "--config", tmp_path / "long.yaml", *flags, status=status)
        return done.stderr if status else json.loads(done.stdout)

    return run


FIXED = ("parallel.sharding=zero3", "train.micro_batch_size=1", "memory.wave=1", "memory.logits=512MiB")


def test_activations_shrink_with_the_degree_and_state_stays_sharded_over_all_ranks(plan):
    kept = (*FIXED, "memory.recompute=none", "memory.offload=none")
    one, two, four = (plan(8, 32768, *kept, f"parallel.context={degree}")["memory_bytes"] for degree in (1, 2, 4))
    assert two["activations"] < 0.52 * one["activations"]
    assert four["activations"] < 0.27 * one["activations"]
    assert (four["weights"], four["optimizer"]) == (one["weights"], one["optimizer"])


def test_a_plan_that_does_not_fit_names_the_context_degree_that_does(plan):
    found = plan(8, 2**18, "memory.offload=none", "memory.recompute=none")
    assert not found["fits"]
    assert "context: 2" in found["advice"]
    assert any("context: 8" in other["settings"] for other in found["alternatives"])


@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_with_chunks_and_offloaded_inputs_the_width_of_the_mlp_hardly_matters(plan, family):
    def activations(*assignments):
        shape = [f"model.family={family}", "model.kv_heads=auto", "memory.recompute=full", "memory.offload=all"]
        found = plan(1, 2**16, *FIXED, *shape, *assignments)
        return found["memory_bytes"]["activations"], found["advice"]

    whole, advice = activations("memory.mlp_chunk=0")
    assert "mlp_chunk: 4096" in advice
    chunked, narrow = activations()[0], activations("model.mlp=64")[0]
    assert chunked < 0.75 * whole
    assert chunked < 1.02 * narrow


@pytest.mark.parametrize(
    ("ranks", "assignments", "message"),
    [
        (24, ["parallel.context=3"], "attention heads (32) and the data-parallel ranks (24); use 1, 2, 4 or 8"),
        (2, ["parallel.context=4"], "the data-parallel ranks (2); use 1 or 2"),
        (
            64,
            ["parallel.context=8", "parallel.tensor=8"],
            "heads of a tensor rank (4) and the data-parallel",
        ),
    ],
)
def test_a_degree_that_does_not_fit_is_refused_with_those_that_do(plan, ranks, assignments, message):
    assert message in plan(ranks, 4096, *assignments, status=2)


@pytest.mark.skipif(ON_GPU, reason="four ranks do not share one card")
def test_a_checkpoint_resumes_under_another_degree(tmp_path):
    # A large eps keeps Adam from blowing up the rounding of gradients that are all but zero.
    model = {"dropout": 0.1, "family": "llama", "heads": 4, "kv_heads": 1}
    config = tiny_config(tmp_path, model=model, train={"steps": 3}, optimizer={"eps": 1e-4})
    train(config, *ONE_STEP, *settings("parallel={context: 4, sharding: zero3}"), ranks=4, status=75)
    train(config, *ONE_STEP, *settings("memory={recompute: full, mlp_chunk: 5}"), status=75)
    train(config, *settings("parallel.context=2"), ranks=2)
    expected = unbroken(config)
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, theirs = ([row[key] for row in read_metrics(output, key)] for output in (tmp_path / "run", expected))
        assert ours == pytest.approx(theirs, rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(expected), atol=2e-5, rtol=0)
