"""Counts a server's calls of the CPU kernels."""

from pathlib import Path

from sglang_cohere.cpu.abi import Library


def start_counting(settings):
    """SGLang calls this in the scheduler. The hook logs the calls since it last ran."""
    names = []
    call = Library.call
    Library.call = lambda self, name, *arguments: (names.append(name), call(self, name, *arguments))

    def log_count(*_):
        with Path(settings["log"]).open("a") as log:
            print(names.count("sc_run"), file=log)
        names.clear()

    return log_count
