"""The peers' model. As a program, it gives a folder with a config.json random weights and a tokenizer."""

import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from benchmark.cases import LEARNING_RATE, LORA_ALPHA, LORA_RANK
from benchmark.inputs import source_texts
from benchmark.jobs import Job


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def load_model(job: Job, folder: Path) -> torch.nn.Module:
    case, contender = job.case, job.contender
    on_gpu = case.device == "cuda"
    dtype = torch.bfloat16 if case.bf16_state or (on_gpu and contender.lora) else torch.float32
    # Left to itself, Transformers takes SDPA where the family has it. GPT-J has only eager and flash attention.
    flash = on_gpu and case.model.family == "gptj" and is_flash_attn_2_available()
    options = {"dtype": dtype, "attn_implementation": "flash_attention_2" if flash else None}
    torch.manual_seed(0)
    if case.shared_weights:
        model = AutoModelForCausalLM.from_pretrained(folder, **options).to(case.device)
    else:
        with torch.device(case.device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **options)
    if case.bf16_state or contender.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if contender.lora:
        from peft import LoraConfig, get_peft_model  # A machine without one peer can still time the others.

        model = get_peft_model(model, LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"))
    if contender.compiled:
        for block in blocks_of(model):
            block.compile()
    return model.train()


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=LEARNING_RATE, weight_decay=0.0, fused=True)


def main(folder: str) -> None:
    config = AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(source_texts(), config.vocab_size, min_frequency=1, special_tokens=["<|endoftext|>"])
    tokenizer.save(f"{folder}/tokenizer.json")


if __name__ == "__main__":
    main(sys.argv[1])
