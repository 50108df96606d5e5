"""PEFT adapters on the small models of experiments.py."""

import warnings

import peft
import torch
from support.experiments import load_model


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


def load_adapter(folder, base, vocabulary=None):
    """Loads an adapter in PEFT, in float64. PEFT must find all of its tensors."""
    model = base if isinstance(base, torch.nn.Module) else load_model(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).double().eval()
