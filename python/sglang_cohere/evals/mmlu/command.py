"""The command line of benchmark/mmlu/bench_sglang.py."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sglang_cohere.evals.client import Client
from sglang_cohere.evals.mmlu.asking import ask_all, prediction_of
from sglang_cohere.evals.mmlu.backends import BACKENDS, Backend, connect
from sglang_cohere.evals.mmlu.download import ensure_data
from sglang_cohere.evals.mmlu.journal import Journal
from sglang_cohere.evals.mmlu.prompts import USUAL_SHOTS, Item, load_items, sample
from sglang_cohere.evals.mmlu.scores import (
    ALLOWED_DROP,
    Gate,
    Score,
    published_scores,
    scores_by_category,
)
from sglang_cohere.evals.results import stamped, write_result
from sglang_cohere.settings import MMLU_DIR


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when --check fails, and 3 when it has too few questions to tell."""
    args = _parser().parse_args(argv)
    url = _url(args)
    available = load_items(ensure_data(args.data_dir), args.ntrain, args.nsub, args.subjects)
    items = sample(available, args.limit or len(available), args.seed)
    backend = connect(url, args.api_key, args.backend, args.model)
    model = args.model or backend.settings["model_path"]
    gate = Gate.for_run(model, args.ntrain, len(available)) if args.check else None
    summary_file = args.save_dir and args.save_dir / "summary.json"
    for path in filter(None, (args.result_file, args.raw_result_file, summary_file)):
        # A path that cannot be written should fail now, not after an hour.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()

    journal = Journal(backend, items, args.restart)
    replies = _ask_the_rest(backend.client, items, args.parallel, journal)
    latency = journal.seconds
    scores = scores_by_category(items, [prediction_of(reply) for reply in replies])

    _print_report(model, items, replies, scores, latency)
    with args.result_file.open("a") as file:
        file.write(_result_line(args, backend, scores["overall"], latency))
    if args.raw_result_file:
        args.raw_result_file.write_text("".join(map(_raw_line, items, replies)))
    if summary_file:
        summary = {name: dataclasses.asdict(score) for name, score in scores.items()}
        write_result(summary_file, "mmlu-summary", {"model": model, "scores": summary})
    journal.discard()
    if gate is None:
        return 0
    verdict, reason = gate.judge(scores["overall"])
    print(f"{verdict.name.replace('_', ' ')}: {reason}")
    return verdict.value


def _url(args: argparse.Namespace) -> str:
    if args.base_url and (args.host or args.port):
        raise ValueError("--base-url names the server already. Drop --host and --port.")
    url = args.base_url or f"{args.host or '127.0.0.1'}:{args.port or 30000}"
    return url if "://" in url else f"http://{url}"


def _ask_the_rest(client: Client, items: list[Item], parallel: int, journal: Journal) -> list[Any]:
    if journal.has_dropped_answers:
        print(
            "Starting again: the server's logprobs do not show that it has the same model as in "
            "the interrupted run."
        )
    if done := len(journal.replies):
        print(f"Resuming with {done} answers of an interrupted run. --restart discards them.")
    rest = [index for index in range(len(items)) if index not in journal.replies]
    questions = [items[index] for index in rest]
    ask_all(client, questions, parallel, lambda place, reply: journal.add(rest[place], reply))
    return [journal.replies[index] for index in range(len(items))]


def _print_report(
    model: str, items: list[Item], replies: list[Any], scores: dict[str, Score], latency: float
) -> None:
    shots = sorted({item.shots for item in items})
    fewer = f" ({shots[0]} where the examples are long)" if len(shots) > 1 else ""
    print(f"MMLU on {model}: {len(items)} questions, {shots[-1]}-shot{fewer}, one greedy token")
    for name, score in scores.items():
        print(f"  {name:16}{score}")
    for known in published_scores(model):
        print(f"  {'published':16}{known.percent:5.1f}  ({known.method}; {known.source})")
    if (tokens := _total(replies, "prompt_tokens")) is not None:
        cached = _total(replies, "cached_tokens")
        share = "" if cached is None else f", of which {cached} came from the prefix cache"
        print(f"Prompt tokens: {tokens}{share}")
    print(f"Total latency: {latency:.3f}")
    print(f"Average accuracy: {scores['overall'].percent / 100:.3f}")


def _total(replies: list[Any], key: str) -> int | None:
    """The sum of a count over all replies, or None where the server does not give it."""
    counts = [count for reply in replies if (count := reply["meta_info"][key]) is not None]
    return sum(counts) if counts else None


def _result_line(args: argparse.Namespace, backend: Backend, overall: Score, latency: float) -> str:
    record: dict[str, Any] = {
        "task": "mmlu",
        "backend": backend.name,
        "num_gpus": backend.gpus,
        "latency": round(latency, 3),
        "accuracy": round(overall.percent / 100, 3),
        "num_requests": overall.total,
        "other": {"nsub": args.nsub, "parallel": args.parallel},
    }
    if args.subjects:
        record["other"] |= {"nsub": len(set(args.subjects)), "subjects": args.subjects}
    return json.dumps(stamped("mmlu-run", record)) + "\n"


def _raw_line(item: Item, reply: Any) -> str:
    record = {
        **dataclasses.asdict(item),
        "output": reply["text"],
        "prediction": prediction_of(reply),
    }
    return json.dumps(stamped("mmlu-answer", record)) + "\n"


def _at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return whole_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Score an SGLang or OpenAI-style server on MMLU.")
    add = parser.add_argument
    add("--ntrain", "-k", type=_at_least(0), default=USUAL_SHOTS, help="examples per prompt")
    add(
        "--data_dir",
        "-d",
        type=Path,
        help=f"holds dev and test (default: ${MMLU_DIR.name}, or a cache)",
    )
    add("--save_dir", "-s", type=Path, help="write the scores per category to summary.json here")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--nsub", type=_at_least(1), default=60, help="score only the first subjects")
    choose("--subjects", nargs="+", default=[], metavar="NAME", help="score only these subjects")
    add("--parallel", type=_at_least(1), default=64, help="requests in flight")
    add("--host", help="default: 127.0.0.1")
    add("--port", type=int, help="default: 30000")
    add("--base-url", help="the server's whole URL, as in http://127.0.0.1:8080/v1")
    add("--api-key", help="sent as a bearer token")
    add("--backend", choices=BACKENDS, help="default: srt for an SGLang server, else openai")
    add("--result-file", type=Path, default=Path("result.jsonl"), help="append one JSON line here")
    add("--raw-result-file", type=Path, help="write one JSON line per question here")
    add("--limit", type=_at_least(1), help="score a random sample of this many questions")
    add("--seed", type=int, default=0, help="chooses the sample")
    add("--restart", action="store_true", help="discard the answers of an interrupted run")
    add("--model", help="the model to score, or its name where the server's path hides it")
    add("--check", action="store_true", help=f"allow {ALLOWED_DROP} below the published score")
    return parser
