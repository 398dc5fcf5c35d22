"""A first run: serve a model with the stock launcher, chat, and score a few questions."""

import shlex
from collections.abc import Sequence

from sglang_cohere.cli.sample_questions import EXAMPLES, QUESTIONS
from sglang_cohere.evals.client import Client
from sglang_cohere.evals.mmlu.asking import ask_all, prediction_of
from sglang_cohere.evals.mmlu.download import ensure_data
from sglang_cohere.evals.mmlu.files import DataError
from sglang_cohere.evals.mmlu.prompts import Item, load_items, make_items, sample
from sglang_cohere.evals.mmlu.scores import scores_by_category
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import DEFAULT_SOURCE, ensure_twin, source_of

_CHAT_PROMPT = "In one sentence, why is the sky blue?"
_MMLU_QUESTIONS = 20
_MMLU_SUBJECTS = 4
_CHANCE = 25
_BETTER_STAND_IN = (
    "For a stand-in that scores well above chance (a 3.4 GB download, and 10 GB of disk), run:\n"
    '  sglang-cohere demo "$(sglang-cohere twin --lean)" --quantization int4\n'
    "On a GPU, leave out --quantization."
)


def run_demo(model: str | None, launch_flags: Sequence[str]) -> None:
    source = source_of(model) if model else DEFAULT_SOURCE
    if source:
        print(_stand_in_notice(source), flush=True)
    path = model or str(ensure_twin())
    label, items = _questions()
    command = shlex.join(
        ["python", "-m", "sglang.launch_server", "--model-path", path, *launch_flags]
    )
    print(f"\nStarting: {command}", flush=True)
    # A first start may download hundreds of gigabytes, so it has no time limit.
    with serve(path, *launch_flags, start_seconds=None) as server:
        print(*(line for line in server.log.splitlines() if "] sglang-cohere" in line), sep="\n")
        print(f"\nUser: {_CHAT_PROMPT}\nModel: {_chat(server, path)}\n", flush=True)
        predictions = [prediction_of(reply) for reply in ask_all(server, items, parallel=16)]
    print(f"\n{label}: {str(scores_by_category(items, predictions)['overall']).strip()}")
    if source:
        print(f"{_stand_in_notice(source)} Chance is {_CHANCE}.")
    if source == DEFAULT_SOURCE:
        print(
            "It is too small to beat chance on MMLU, so this score cannot tell a right server "
            f"from a wrong one.\n{_BETTER_STAND_IN}"
        )


def _stand_in_notice(source: str) -> str:
    return (
        f"This is a stand-in, not a Cohere model: {source} rewritten as a Cohere2 "
        "checkpoint. Its reply and its score are that model's."
    )


def _chat(client: Client, model: str) -> str:
    messages = [{"role": "user", "content": _CHAT_PROMPT}]
    request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 80}
    return client.post("/v1/chat/completions", request)["choices"][0]["message"]["content"]


def _questions() -> tuple[str, list[Item]]:
    try:
        items = sample(load_items(ensure_data(), subjects=_MMLU_SUBJECTS), _MMLU_QUESTIONS)
    except DataError as error:
        print(f"{error}\nUsing this project's own questions instead.")
        label = "Our own questions (model-written and model-labelled; not MMLU)"
        return label, make_items("general_knowledge", EXAMPLES, QUESTIONS)
    return f"MMLU, a sample from its first {_MMLU_SUBJECTS} subjects", items
