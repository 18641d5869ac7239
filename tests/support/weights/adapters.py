"""These helpers write LoRA adapters with peft, and compute peft's answers with them."""

import re
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support import chats, reference

TEXT = r".*language_model.*_proj"
TOWER = r".*vision_model.*(_proj|fc1|fc2|patch_embedding)"
EVERY_MAP = r".*(_proj|fc1|fc2|projector|lm_head)"
OLD_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "lm_head": "language_model.lm_head",
    "model.": "",
}


def write(base, folder, seed=0, **options):
    """Saves an adapter with random trained tensors, and returns the reference model with it unmerged."""
    tuned = reference.fresh(base)
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(
            tuned.model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **options})
        ).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.04 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return tuned


def answers(tuned, conversations):
    return [tuned.greedy(chat, chats.ANSWER_TOKENS) for chat in conversations]


def edit(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({name: t.clone() for name, t in change(load_file(path)).items()}, path)


def with_old_names(tensors):
    def old(name):
        path = name.removeprefix("base_model.model.")
        prefix = next(prefix for prefix in OLD_PREFIXES if path.startswith(prefix))
        return "base_model.model." + re.sub(re.escape(prefix), OLD_PREFIXES[prefix], path, count=1)

    return {old(name): tensor for name, tensor in tensors.items()}
