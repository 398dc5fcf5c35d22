"""Has PEFT write adapters, and merge each into a copy of the weights. It runs on its own."""

import sys
from pathlib import Path

import torch

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "everything": {"r": 4, "target_modules": [*ATTENTION, *MLP, "embed_tokens", "lm_head"]},
    "halves": {"r": 3, "target_modules": ["v_proj", "up_proj"], "use_rslora": True},
    "head": {"r": 2, "target_modules": ["lm_head"]},
    "embedding": {"r": 2, "target_modules": ["embed_tokens"]},
}


def write_adapters(base, folder):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    sees = "vision_config" in (base / "config.json").read_text()
    loader = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    common = {"lora_alpha": 2, "init_lora_weights": False, "exclude_modules": ".*vision_tower.*"}
    for seed, (name, settings) in enumerate(ADAPTERS.items()):
        torch.manual_seed(seed)
        model = loader.from_pretrained(base, dtype=torch.float32)
        # An adapter of one of the two leaves the other as it is.
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model = get_peft_model(model, LoraConfig(**common, **settings))
        for parameter in model.lm_head.lora_B.parameters() if hasattr(model.lm_head, "r") else ():
            parameter.data *= 16  # The logit scale would hide it.
        model.save_pretrained(folder / name, save_embedding_layers=name == "everything")
        model.merge_and_unload().save_pretrained(folder / f"{name}-merged")


if __name__ == "__main__":
    write_adapters(*map(Path, sys.argv[1:]))
