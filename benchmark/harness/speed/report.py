"""A run of the speed benchmark as text, as a file and as a plot."""

import dataclasses
import importlib.metadata
import platform
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from harness.speed.engines import OURS
from harness.speed.results import HEADLINE_CELLS, WidthResult
from sglang_cohere.cpu.library import active_library
from sglang_cohere.evals.results import ResultError, read_results, write_result
from sglang_cohere.spec import ModelSpec


def describe_machine() -> dict[str, str]:
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = info.get("model name", platform.machine())
    return {
        "cpu": f"{cpu} (family {info['cpu family']})" if "cpu family" in info else cpu,
        "threads": str(torch.get_num_threads()),
        "instruction set": active_library().instruction_set,
        **{name: importlib.metadata.version(name) for name in ("sglang", "torch", "transformers")},
    }


def read_quality(file: Path) -> Mapping[str, float]:
    """Each format's mean KL."""
    for record in read_results(file):
        if record["format"] == "quality":
            return record["mean_kl"]
    raise ResultError(f"{file} is not a result of compare_formats.py.")


@dataclass
class Report:
    shape: str
    machine: dict[str, str]
    widths: list[WidthResult] = field(default_factory=list)

    def save(self, file: Path) -> None:
        write_result(file, "speed", dataclasses.asdict(self))

    def plot(self, file: Path, quality: Mapping[str, float] | None = None) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        rows = [(w.width, name, e) for w in self.widths for name, e in w.engines.items()]
        labels = [f"{OURS} {width}" if name == OURS else name for width, name, _ in rows]
        colours = ["#d9541e" if name == OURS else "#8a949e" for _, name, _ in rows]
        figure = Figure(figsize=(14, 1.2 + 0.32 * len(rows)), layout="constrained")
        engines = [engine for *_, engine in rows]
        panels = {f"{cell}, tokens/s": [e.median(cell) for e in engines] for cell in HEADLINE_CELLS}
        if quality:
            # OpenVINO's formats have our names, but were not measured.
            own = (label.removesuffix(" -rtr") for label in labels)
            formats = [label if "OpenVINO" in label else label.split()[-1] for label in own]
            panels["KL on a stand-in (less is better)"] = [quality.get(f, 0) for f in formats]
        panels["memory, GB (less is better)"] = [e.peak_bytes / 1e9 for e in engines]
        panels["start, s (less is better)"] = [e.start_seconds for e in engines]
        for axes, title in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
            bars = axes.barh(labels, panels[title], color=colours)
            axes.bar_label(bars, fmt=lambda x: f"{x:.3g}" if x else "not measured", padding=3)
            axes.set_title(title, fontsize="medium")
            axes.set(xticks=[], xmargin=0.2, ylim=(len(rows) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        machine = "{cpu}, {threads} threads, {instruction set}".format_map(self.machine)
        figure.suptitle(f"{self.shape} with random weights on {machine}")
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(file)


def table(result: WidthResult, spec: ModelSpec) -> str:
    cells = result.cells
    limit = result.limit
    ratios = result.ratios()
    rows = [[result.width, *cells, "peak GB", "start, s"], ["---"] * (len(cells) + 3)]
    for name, engine in result.engines.items():
        speeds = (_spread(engine.speeds.get(cell, [])) for cell in cells)
        rows.append(
            [name, *speeds, f"{engine.peak_bytes / 1e9:.2f}", f"{engine.start_seconds:.0f}"]
        )
    rate = limit.operations(result.width)
    rows += [
        [f"ceiling ({limit.bytes_per_second / 1e9:.1f} GB/s, {rate / 1e9:.0f} GOP/s)"]
        + [_figure(limit.speed(spec, cell, result.width)) for cell in cells],
        ["our share of the ceiling", *(f"{result.share(spec, cell):.0%}" for cell in cells)],
    ]
    if ratios:
        name = f"ours over the best peer (mean {result.mean_ratio():.2f}x)"
        rows.append([name, *(f"{ratios[cell]:.2f}x" if cell in ratios else "" for cell in cells)])
    lines = [f"| {' | '.join(row + [''] * (len(rows[0]) - len(row)))} |" for row in rows]
    lines += ["", *(f"- {name}: {engine.settings}" for name, engine in result.engines.items())]
    if result.idle_bytes:
        lines.append(
            f"- Beyond SGLang's own {result.idle_bytes / 1e9:.2f} GB, our peak is "
            f"{result.memory_ratio():.2f} times the weights and KV pool."
        )
    if result.first_start_seconds:
        lines.append(
            f"- Our first start, which packs the weights, took {result.first_start_seconds:.0f} s. "
            f"A tiny model takes {result.idle_start_seconds:.0f} s."
        )
    return "\n".join(lines)


def _spread(values: list[float]) -> str:
    if not values:
        return "not timed"
    spread = f" ({_figure(min(values))} to {_figure(max(values))})" if len(values) > 1 else ""
    return f"{_figure(statistics.median(values))}{spread}"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
