"""The peers' side of the tasks that are one command. But for the first step, a clock starts after the imports."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from benchmark.cases import CLIP_NORM, LEARNING_RATE, PROMPT
from benchmark.inputs import batches, digest_of, prompts_of, targets_of
from benchmark.jobs import Files, Job
from benchmark.peer import micro_batches
from benchmark.peer_engines import Plain
from benchmark.peer_model import load_model

Outcome = tuple[float, float | None]  # when the clock started, and the answer


def import_model_code(files: Files) -> None:
    """Transformers imports a family's code when it is first asked for."""
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(files.model))]


def take_step(engine: Plain, index: int) -> float:
    batch = batches(engine.job)[index]
    return float(engine.step(micro_batches(engine.job, batch), targets_of(batch)))


def first_step(job: Job, files: Files) -> Outcome:
    rows = [row | {"labels": row["input_ids"]} for sequence in batches(job)[0] for row in sequence]
    options = {"max_steps": 1, "learning_rate": LEARNING_RATE, "max_grad_norm": CLIP_NORM, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": job.case.batch, "use_cpu": job.case.device == "cpu", "report_to": "none"}
    arguments = transformers.TrainingArguments(str(files.output), **options)
    return 0, transformers.Trainer(load_model(job, files.model), arguments, train_dataset=rows).train().training_loss


def resume(job: Job, files: Files) -> Outcome:
    """From the two files that Trainer's checkpoints hold."""
    engine, folder = Plain(job, load_model(job, files.model)), files.output / "checkpoint"
    take_step(engine, 0)
    engine.model.save_pretrained(folder)
    torch.save(engine.optimizer.state_dict(), folder / "optimizer.pt")
    del engine
    start = time.time()
    engine = Plain(job, load_model(job, folder))
    engine.optimizer.load_state_dict(torch.load(folder / "optimizer.pt", mmap=True))
    return start, take_step(engine, 1)


def export(job: Job, files: Files) -> Outcome:
    """From a distributed checkpoint to files that are on the disk, as the trainer's are."""
    import torch.distributed.checkpoint as dcp

    dcp.save(load_model(job, files.model).state_dict(), checkpoint_id=files.output / "checkpoint", no_dist=True)
    start = time.time()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(files.model))
    model.to_empty(device="cpu").tie_weights()
    dcp.load(model.state_dict(), checkpoint_id=files.output / "checkpoint", no_dist=True)
    model.save_pretrained(files.output / "exported")
    for path in (files.output / "exported").iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return start, None


def evaluate(job: Job, files: Files) -> Outcome:
    start = time.time()
    model, rows = load_model(job, files.model).eval(), [sequence for batch in batches(job) for sequence in batch]
    targets = targets_of(rows)
    with torch.inference_mode():
        return start, sum(float(model(**part, num_items_in_batch=targets).loss) for part in micro_batches(job, rows))


def generate(job: Job, files: Files) -> Outcome:
    """All prompts in one batch, padded on the left. Token 0 is the EOS."""
    texts = prompts_of(job.case) if job.case.task == "prompts" else [PROMPT]
    start = time.time()
    tokenizer = Tokenizer.from_file(str(files.model / "tokenizer.json"))
    tokenizer.enable_padding(direction="left")
    encodings = tokenizer.encode_batch(texts)
    prompts = torch.tensor([each.ids for each in encodings])
    mask = torch.tensor([each.attention_mask for each in encodings])
    options = {"max_new_tokens": job.case.new_tokens(), "do_sample": False, "use_cache": True, "pad_token_id": 0}
    model = load_model(job, files.model).eval()
    with torch.inference_mode():
        added = model.generate(prompts, attention_mask=mask, **options)[:, prompts.shape[1] :].tolist()
    return start, digest_of([ids[: ids.index(0) + 1] if 0 in ids else ids for ids in added])


TASKS = {"first-step": first_step, "resume": resume, "export": export, "eval": evaluate}
TASKS |= {"load": generate, "generate": generate, "prompts": generate}


def main(order: str) -> None:
    job, files = pickle.loads(Path(order).read_bytes())
    import_model_code(files)
    start, answer = TASKS[job.case.task](job, files)
    ended = time.time()
    (files.output / "rank-0.json").write_text(
        json.dumps({"seconds": [ended - start], "ended": ended, "answer": answer})
    )


if __name__ == "__main__":
    main(sys.argv[1])
