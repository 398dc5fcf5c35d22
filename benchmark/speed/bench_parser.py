"""Times the reply parser at 4,000 and 40,000 tokens. See docs/chat.md."""

import time

from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser
from sglang_cohere.cli.exits import run_command

# What opens a reply, and the tokens that then repeat.
REPLIES = {
    "cited answer": (
        "<|START_RESPONSE|>",
        ["It", " is", " <co", ">", "so", "</co", ": 0:[1]", ">"],
    ),
    "one long span": ("<|START_RESPONSE|><co>", [" word"]),
    "long arguments": ('<|START_ACTION|>[{"tool_name": "f", "parameters": {"a": "', [" word"]),
    "Command R": ("Grounded answer:", ["It", " is", " <co: 1", ">", "so", "</co", ": 1>", "\n"]),
}
MAX_GROWTH = 15


def seconds(name: str, tokens: int) -> float:
    opening, cycle = REPLIES[name]
    parser = ReplyParser(ReplyFormat(has_labels=name == "Command R"))
    started = time.perf_counter()
    for piece in [opening, *cycle * (tokens // len(cycle))]:
        parser.feed(piece)
    parser.finish()
    return time.perf_counter() - started


def main() -> int:
    growths = []
    for name in REPLIES:
        short, long = (min(seconds(name, tokens) for _ in range(5)) for tokens in (4000, 40000))
        growths.append(long / short)
        print(f"{name}: {1000 * short:.0f} ms and {1000 * long:.0f} ms, {growths[-1]:.1f} times")
    return int(max(growths) > MAX_GROWTH)


if __name__ == "__main__":
    run_command(main)
