"""The peers' model. As a program, it gives a folder with a config.json random weights and a tokenizer."""

import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from benchmark.cases import LEARNING_RATE, LORA_ALPHA, LORA_RANK, Case
from benchmark.inputs import source_texts
from benchmark.jobs import Job


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def causal_sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, None]:
    """In place of GPT-J's eager attention. Its rotation leaves Q and K in fp32, and padding is only on the right."""
    return scaled_dot_product_attention(query.to(value.dtype), key.to(value.dtype), value, is_causal=True), None


def tune(model: torch.nn.Module, case: Case) -> None:
    """The compiler fuses the blocks, which leaves attention and the loss."""
    if case.model.family == "gptj":
        for block in blocks_of(model):
            block.attn._attn = causal_sdpa
    # Liger has no loss for the other families, and its kernels need a GPU.
    if case.model.is_gated() and case.device == "cuda":
        import liger_kernel.transformers as liger

        patch = getattr(liger, f"apply_liger_kernel_to_{case.model.family}")
        patch(model=model, fused_linear_cross_entropy=True, rope=False, rms_norm=False, swiglu=False)


def load_model(job: Job, folder: Path) -> torch.nn.Module:
    case, contender = job.case, job.contender
    on_gpu = case.device == "cuda"
    dtype = torch.bfloat16 if case.bf16_state or (on_gpu and contender.lora) else torch.float32
    # Left to itself, Transformers takes SDPA where the family has it. GPT-J has only eager and flash attention.
    flash = on_gpu and case.model.family == "gptj" and not contender.tuned and is_flash_attn_2_available()
    options = {"dtype": dtype, "attn_implementation": "flash_attention_2" if flash else None}
    if contender.experts:
        options["experts_implementation"] = contender.experts
    torch.manual_seed(0)
    if case.shared_weights:
        model = AutoModelForCausalLM.from_pretrained(folder, **options).to(case.device)
    else:
        with torch.device(case.device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **options)
    if contender.tuned:
        tune(model, case)
    elif case.bf16_state or contender.recompute:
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
