"""Times the first token after a large image, beside transformers. See docs/performance.md."""

import argparse
import io
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.speed.report import describe_machine
from sglang_cohere.cli.exits import run_command
from sglang_cohere.cpu.threads import claim_cores
from sglang_cohere.evals.pictures import data_url, picture, saved
from sglang_cohere.evals.random_model import COMMAND_R7B, R7B_EIGHTH
from sglang_cohere.evals.random_vision import (
    COMMAND_A_TOWER,
    compass_config,
    vision_config,
    write_vision_model,
)
from sglang_cohere.evals.server import serve
from sglang_cohere.weights.cache import cache_folder

TARGET = 1.3
# North-Micro-Vision's text model. Its tower has transformers' default sizes.
MICRO = {**COMMAND_R7B, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
MICRO |= {"num_attention_heads": 16, "vocab_size": 262144}
# Each model's config, and its image's size: twelve tiles and a thumbnail, or 768 tokens.
MODELS = {
    "vision": (vision_config("cohere2_vision", R7B_EIGHTH, COMMAND_A_TOWER, 28672), (2048, 1536)),
    "compass": (compass_config(MICRO, {}), (1024, 768)),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to our server.")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--model", choices=MODELS, default="vision")
    args, flags = parser.parse_known_args()
    claim_cores(rank=0, ranks=1)
    config, large = MODELS[args.model]
    if not (path := cache_folder() / "random" / args.model).exists():
        write_vision_model(path, config)
    processor = transformers.AutoProcessor.from_pretrained(path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Out of the mapped file, as ours are.
    text = f"{processor.image_token} What is this?"

    @torch.no_grad()
    def theirs(file: bytes) -> None:
        inputs = processor(images=[Image.open(io.BytesIO(file))], text=text, return_tensors="pt")
        model(**inputs, logits_to_keep=1)

    print(", ".join(f"{key} {value}" for key, value in describe_machine().items()))
    with serve(path, "--max-total-tokens", 8192, *flags) as server:
        engines = {
            "sglang-cohere": lambda file: server.generate(text, 1, image_data=data_url(file)),
            "transformers": theirs,
        }
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        # The first, of one tile, warms up. Each image is new, so that no cache helps.
        for seed, size in enumerate([(64, 64)] + [large] * args.rounds):
            file = saved(picture(*size, seed), "JPEG")
            for name, answer in engines.items():
                started = time.perf_counter()
                answer(file)
                seconds[name] += [time.perf_counter() - started] * (size == large)
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
    ours, peer = map(statistics.median, seconds.values())
    print(f"{peer / ours:.2f} times as fast; the target is {TARGET}")
    return int(peer / ours < TARGET)


if __name__ == "__main__":
    run_command(main)
