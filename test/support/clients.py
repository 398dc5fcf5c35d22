"""Other people's clients, which scripts/test installs into an environment of their own."""

import sys
from pathlib import Path

import pytest

_PROGRAMS = Path(sys.prefix).with_name(".venv") / "clients" / "bin"


def client_program(name):
    if not (_PROGRAMS / name).exists():
        pytest.skip("other people's clients are absent; scripts/test installs them")
    return str(_PROGRAMS / name)
