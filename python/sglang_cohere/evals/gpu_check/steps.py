"""The steps in their order, and the process that runs one of them."""

import dataclasses
import json
import pkgutil
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_cohere.evals.process_group import unwind_on_signals
from sglang_cohere.evals.verify.report import Check

# The functions are listed by name, so that an import that fails stops only its own step.
STEPS = {
    "kernels": "kernels:check_kernels",
    "dense": "parity:dense",
    "qk-norm": "parity:qk_norm",
    "moe": "parity:moe",
    "vision": "parity:vision",
    "lora": "parity:lora",
    "fp8": "parity:fp8",
    "ngram": "parity:ngram",
    "eagle": "parity:eagle",
    "far-key": "far_key:far_key",
    "r7b-speed": "speed:command_r7b",
    "32k-requests": "speed:long_contexts",
    "north-speed": "speed:north",
}
# The steps that measure need the GPU to themselves.
MEASURING = frozenset(step for step, function in STEPS.items() if function.startswith("speed:"))
OUTCOME_FILE = "outcome.json"


@dataclass
class Outcome:
    checks: list[Check]
    figures: dict[str, Any] = field(default_factory=dict)


def run_step(step: str, folder: Path, flags: list[str]) -> Outcome:
    return pkgutil.resolve_name(f"{__package__}.{STEPS[step]}")(folder, flags)


def main() -> int:
    unwind_on_signals()
    step, folder, *flags = sys.argv[1:]
    try:
        outcome = run_step(step, Path(folder), flags)
    except Exception:  # Whatever went wrong, the report should show it.
        traceback.print_exc()
        return 1
    (Path(folder) / OUTCOME_FILE).write_text(json.dumps(dataclasses.asdict(outcome)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
