"""PEFT adapters on the small models of experiments.py."""

import warnings

import peft
import torch
from support.experiments import load_model

# What get_4bit_type("nf4") of bitsandbytes 0.51.0 (MIT licence) gave.
NF4_LEVELS = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def make_adapter(folder, base, vocabulary=None, **options):
    """Saves a seeded adapter in which nothing is zero or still equal to the base, and returns its folder."""
    torch.manual_seed(1)
    model = load_model(base, torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    options = dict(task_type="CAUSAL_LM", r=3, lora_alpha=5, target_modules="all-linear") | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    model.save_pretrained(folder)
    return folder


def round_to_nf4(model):
    """Rounds the blocks' matrices as bitsandbytes does, in runs of 64 inputs, and returns the model."""
    levels = torch.tensor(NF4_LEVELS)
    for module in model.modules():
        is_transposed = type(module).__name__ == "Conv1D"
        if is_transposed or (isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()):
            matrix = module.weight.data.T if is_transposed else module.weight.data
            blocks = matrix.float().reshape(-1, 64)
            scales = blocks.abs().amax(1, keepdim=True)
            codes = ((blocks / scales)[..., None] - levels).abs().argmin(-1)
            matrix.copy_((levels[codes] * scales).view(matrix.shape))
    return model


def load_adapter(folder, base, vocabulary=None):
    """Loads an adapter in PEFT, in float64. PEFT must find all of its tensors."""
    model = base if isinstance(base, torch.nn.Module) else load_model(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).double().eval()
