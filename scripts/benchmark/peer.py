"""One rank of a peer: trains a case with Transformers and writes its timings as JSON."""

import argparse
import json
import resource
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from benchmark.cases import CASES, CLIP_NORM, CONTENDERS, LEARNING_RATE, LORA_ALPHA, LORA_RANK, Case, Contender


def make_model(folder: Path, case: Case, contender: Contender, ranks: int) -> torch.nn.Module:
    on_gpu = case.device == "cuda"
    dtype = torch.bfloat16 if case.bf16_state or (on_gpu and contender.lora) else torch.float32
    # Left to itself, Transformers takes SDPA where the family has it. GPT-J has only eager and flash attention.
    attention = "flash_attention_2" if on_gpu and case.family == "gptj" and is_flash_attn_2_available() else None
    config = AutoConfig.from_pretrained(folder)
    if case.family == "gptj":
        config.activation_function = "gelu_pytorch_tanh"  # The same function as gelu_new, in one pass over memory.
    torch.manual_seed(0)
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    blocks = model.base_model.h if case.family == "gptj" else model.base_model.layers
    if case.bf16_state:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if contender.lora:
        from peft import LoraConfig, get_peft_model  # A machine without PEFT can still time the others.

        model = get_peft_model(model, LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"))
    if contender.compiled:
        for block in blocks:
            block.compile()
    if contender.sharded:
        mesh = init_device_mesh(case.device, (ranks,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if on_gpu else MixedPrecisionPolicy()
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
    return model.train()


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor, case: Case) -> float:
    total = torch.zeros((), device=case.device)
    for part in ids.to(case.device).split(case.peer_micro_batch):
        with torch.autocast(case.device, torch.bfloat16, enabled=case.device == "cuda"):
            loss = model(input_ids=part, labels=part).loss * (len(part) / len(ids))
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], CLIP_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return float(total)  # Reading it waits for the GPU.


def time_checkpoint(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> float:
    dist.barrier()
    start = time.perf_counter()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    seconds = time.perf_counter() - start
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in dict(case=str, contender=str, inputs=Path, output=Path, steps=int, rank=int, ranks=int).items():
        parser.add_argument(name, type=kind)
    options = parser.parse_args()
    case, contender = CASES[options.case], CONTENDERS[options.contender]
    on_gpu = case.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(options.rank)
    if contender.sharded:
        store = f"file://{options.output}/rendezvous"
        dist.init_process_group("nccl" if on_gpu else "gloo", store, rank=options.rank, world_size=options.ranks)

    model = make_model(options.inputs / "model", case, contender, options.ranks)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    rows = (options.inputs / "train.jsonl").read_text().splitlines()
    batches = torch.tensor([json.loads(row)["input_ids"] for row in rows]).split(case.batch)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    seconds, losses = [], []
    for step in range(options.steps):
        start = time.perf_counter()
        if case.save_every and step > 0:  # A synchronous save costs the same with no steps in between.
            seconds.append(time_checkpoint(model, optimizer, options.output / "checkpoint"))
            continue
        losses.append(train_step(model, optimizer, batches[step].chunk(options.ranks)[options.rank], case))
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {"seconds": seconds, "losses": losses, "peak_memory_bytes": peak}
    (options.output / f"rank-{options.rank}.json").write_text(json.dumps(result))
    if contender.sharded:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
