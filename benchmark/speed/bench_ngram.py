"""Times decode on the twin with and without NGRAM. See docs/performance.md."""

import argparse
import contextlib
import statistics
import time

from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.client import Client
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import DEFAULT_SOURCE, ensure_twin

DOCUMENT = (
    "The lighthouse on Varrow Point was built in 1871, after three cargo ships were lost in one "
    "winter. Its first keeper, Edith Marlowe, recorded the weather every four hours for thirty "
    "years. The lamp burned whale oil until 1904, then paraffin, and was wired for electricity "
    "in 1938. Today the tower belongs to a local trust, which opens it to visitors on Sundays "
    "and uses the old notebooks to study how storms along the coast have changed."
)
# Each task's prompt, and the least ratio to plain decode that we aim for.
TASKS = {
    "quoting": (f"Repeat this text exactly, word for word:\n\n{DOCUMENT}", 2.0),
    "free": ("Explain to a child why the sky is blue, and why sunsets are red.", 0.95),
}
NEW_TOKENS = 96


def decode(client: Client, prompt: str) -> tuple[float, str]:
    """Tokens a second after the first, and the reply."""

    def ask(tokens: int) -> tuple[float, int, str]:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
        started = time.perf_counter()
        reply = client.post("/v1/chat/completions", {**body, "model": "twin", "max_tokens": tokens})
        text = reply["choices"][0]["message"]["content"]
        return time.perf_counter() - started, reply["usage"]["completion_tokens"], text

    # The first request fills the prefix cache.
    first_token = min(ask(1)[0] for _ in range(2))
    seconds, tokens, text = ask(NEW_TOKENS)
    return (tokens - 1) / (seconds - first_token), text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=DEFAULT_SOURCE)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    flags = ["--max-total-tokens", "9000", *flags]

    twin = ensure_twin(args.source)
    missed = False
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(serve(twin, *flags))
        drafting = stack.enter_context(serve(twin, *flags, "--speculative-algorithm", "NGRAM"))
        print(f"The twin of {args.source}, a stand-in, with {' '.join(flags)}")
        for task, (prompt, target) in TASKS.items():
            rounds = [(decode(plain, prompt), decode(drafting, prompt)) for _ in range(args.rounds)]
            ratios = [fast / slow for (slow, _), (fast, _) in rounds]
            speed = statistics.median(r[0][0] for r in rounds)
            ratio = statistics.median(ratios)
            (_, expected), (_, reply) = rounds[0]
            print(
                f"{task}: {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times plain "
                f"decode's {speed:.1f} tokens a second; target {target}. "
                f"{'The same' if reply == expected else 'Another'} reply: {reply!r}"
            )
            missed |= ratio < target
    return int(missed)


if __name__ == "__main__":
    run_command(main)
