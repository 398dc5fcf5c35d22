"""Times replies with drafts beside plain decode, on chat requests that a small model can answer."""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from sglang_cohere.evals.client import Client

_DOCUMENT = (
    "The lighthouse on Varrow Point was built in 1871, after three cargo ships were lost in one "
    "winter. Its first keeper, Edith Marlowe, recorded the weather every four hours for thirty "
    "years. The lamp burned whale oil until 1904, then paraffin, and was wired for electricity "
    "in 1938. Today the tower belongs to a local trust, which opens it to visitors on Sundays "
    "and uses the old notebooks to study how storms along the coast have changed."
)
_CODE = '''def load_orders(path, minimum_total=0):
    """Reads the orders in a CSV file, and skips those below a total."""
    orders = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            total = float(row["price"]) * int(row["quantity"])
            if total < minimum_total:
                continue
            orders.append({"id": row["id"], "customer": row["customer"], "total": total})
    orders.sort(key=lambda order: order["total"], reverse=True)
    return orders
'''
_EDIT = "Rename the argument minimum_total to threshold. Reply with the whole function."
_QUESTIONS = (
    "Explain to a child why the sky is blue, and why sunsets are red.",
    "What should I think about before I adopt a dog?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why did the Roman Empire fall?",
)
_NUMBERED = [f"{n}. {question}" for n in range(8) for question in _QUESTIONS]
_FIELDS = {"city_name": "string", "country_name": "string", "number_of_inhabitants": "integer"}
_CITY = {"type": "object", "properties": {name: {"type": kind} for name, kind in _FIELDS.items()}}
_CITIES = {"type": "array", "items": {**_CITY, "required": [*_FIELDS]}, "minItems": 3}


class Task(NamedTuple):
    prompts: Sequence[str]
    sampling: Mapping[str, Any] = {}
    streams: int = 1
    new_tokens: int = 48
    """Short turns let the servers meet a shared machine in the same state."""


TASKS = {
    "free": Task(_QUESTIONS),
    "quoting": Task([f"Repeat this text exactly, word for word:\n\n{_DOCUMENT}"], new_tokens=96),
    "editing": Task([f"```python\n{_CODE}```\n\n{_EDIT}"], new_tokens=160),
    # So hot that the reply is noise, and never repeats itself.
    "no match": Task(_QUESTIONS[:2], {"temperature": 50, "sampling_seed": 0, "ignore_eos": True}),
    "JSON": Task(["List three large cities as JSON."], {"json_schema": json.dumps(_CITIES)}),
    "4 streams": Task(_NUMBERED[:12], streams=4, new_tokens=24),
    "16 streams": Task(_NUMBERED, streams=16, new_tokens=24),
}


def compare(
    name: str, plain: Client, drafting: Mapping[str, Client], rounds: int
) -> dict[str, float]:
    """Prints and returns each server's median speed over plain decode. They take turns."""
    task = TASKS[name]
    chats = _as_chats(plain, task.prompts)
    groups = [chats[i : i + task.streams] for i in range(0, len(chats), task.streams)]
    servers = {"plain": plain, **drafting}
    speeds: dict[str, list[float]] = {label: [] for label in servers}
    replies: dict[str, list[str]] = {}
    for _ in range(rounds):
        runs = [[_decode(server, task, group) for server in servers.values()] for group in groups]
        for label, own in zip(servers, zip(*runs, strict=True), strict=True):
            speeds[label].append(sum(run.tokens for run in own) / sum(run.seconds for run in own))
            replies[label] = [reply for run in own for reply in run.replies]
    print(f"{name}: plain decode writes {statistics.median(speeds['plain']):.1f} tokens a second")
    medians = {}
    for label in drafting:
        ratios = [fast / slow for fast, slow in zip(speeds[label], speeds["plain"], strict=True)]
        medians[label] = statistics.median(ratios)
        same = sum(map(str.__eq__, replies[label], replies["plain"]))
        print(
            f"  {label}: {medians[label]:.3g} times ({min(ratios):.3g} to {max(ratios):.3g}); "
            f"{same} of {len(task.prompts)} replies are the same"
        )
    return medians


class _Run(NamedTuple):
    tokens: int
    seconds: float
    replies: list[str]


def _decode(client: Client, task: Task, prompts: Sequence[list[int]]) -> _Run:
    """Leaves out each reply's first token, and its time."""

    def ask(tokens: int) -> _Run:
        sampling = {"temperature": 0, "max_new_tokens": tokens, **task.sampling}
        started = time.perf_counter()
        # Separate requests would join the batch at moments that differ from run to run.
        replies = client.generate(prompts, tokens, sampling_params=sampling)
        seconds = time.perf_counter() - started
        count = sum(reply["meta_info"]["completion_tokens"] for reply in replies)
        return _Run(count, seconds, [reply["text"] for reply in replies])

    ask(1)  # This fills the prefix cache.
    first, whole = ask(1), ask(task.new_tokens)
    return _Run(whole.tokens - first.tokens, whole.seconds - first.seconds, whole.replies)


def _as_chats(client: Client, prompts: Sequence[str]) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(client.get("/model_info")["tokenizer_path"])
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    ids: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return ids
