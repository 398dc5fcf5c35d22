"""ik_llama.cpp, through the programs that its build makes."""

import argparse
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.speed.memory import PeakMemory
from sglang_cohere.evals.loads import Prompts
from sglang_cohere.weights.cache import new_folder

_BENCH = "llama-batched-bench"
_QUANTISE = "llama-quantize"
_ROW = re.compile(r"^\|\s*\d+ \|.*$", re.MULTILINE)


@dataclass(frozen=True)
class IkBuild:
    folder: Path

    @classmethod
    def at(cls, folder: str) -> "IkBuild":
        """For argparse, which shows this error with the flag's name."""
        for name in (_BENCH, _QUANTISE):
            if not os.access(Path(folder) / name, os.X_OK):
                raise argparse.ArgumentTypeError(f"{folder} has no program {name}")
        return cls(Path(folder).resolve())

    def run(self, program: str, *arguments: object) -> str:
        command = [str(self.folder / program), *map(str, arguments)]
        # Its programs leave a log in the working folder.
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", cwd=folder
            )
        if done.returncode:
            raise RuntimeError(f"{program} failed. Its output ends:\n{done.stderr[-3000:]}")
        return done.stdout + done.stderr

    def convert(self, source: Path, file: Path, kind: str, *options: object) -> None:
        self.run(_QUANTISE, *options, source, file, kind)

    def ensure_quantised(self, source: Path, kind: str) -> Path:
        """`source` is a cached 16-bit file, and the result is cached beside it."""
        folder = source.parent.with_name(f"{source.parent.name}-ik-{kind}")
        if not folder.exists():
            with new_folder(folder) as staging:
                self.convert(source, staging / source.name, kind)
        return folder / source.name


class IkEngine:
    """Each load is one run of its benchmark, which times itself once the model is read."""

    pid = 0

    def __init__(
        self, build: IkBuild, file: Path, threads: int, kv_tokens: int, repack: bool
    ) -> None:
        self._build = build
        self._file = file
        # Read, not mapped, so that the weights count as its memory as ours do.
        self._flags = ["-t", threads, "-c", kv_tokens, "-b", 2048, "-ub", 512, "--no-mmap"]
        self._flags += ["-rtr"] if repack else []
        self.peak_bytes = 0

    def settings(self) -> str:
        return " ".join(map(str, [_BENCH, *self._flags]))

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        sizes = ["-npp", len(prompts[0]), "-ntg", steps, "-npl", len(prompts)]
        memory = PeakMemory()
        with memory.watching():
            output = self._build.run(_BENCH, "-m", self._file, *self._flags, *sizes)
        self.peak_bytes = max(self.peak_bytes, memory.bytes)
        return read_seconds(output)

    def answer_after(self, prefix: list[int], questions: Prompts) -> float:
        raise NotImplementedError("Its benchmark has no prompts that share only their start.")


def read_seconds(output: str) -> tuple[float, float]:
    """The seconds of prefill and of decode in the benchmark's table of one row."""
    if not (row := _ROW.search(output)):
        raise RuntimeError(f"{_BENCH} printed no result. Its output ends:\n{output[-3000:]}")
    cells = row[0].strip("|").split("|")
    return float(cells[4]), float(cells[6])
