"""Checkpoints that each format's own tool has quantised."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.formats.choice import (
    checked_as_quantised,
    naming_format,
    read_matrices,
    reader_for,
)
from support.checkpoints import export, write_adapters
from support.models import BLOCKY, soften, write_model

TOOLS = Path(sys.prefix) / "exporters"


def run_exporters(source, folder, *arguments, script=export):
    if not TOOLS.is_dir():
        pytest.skip("the formats' own tools are absent; scripts/test installs them")
    command = [sys.executable, "-P", script.__file__, source, folder, *arguments]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(TOOLS)}, check=True)
    return folder


def make_adapters(base):
    """Each of `write_adapters.ADAPTERS`, and its merged weights, in a folder of the base."""
    return run_exporters(base, base, script=write_adapters)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A folder with one small Cohere2 model in each of `export.RECIPES`."""
    folder = tmp_path_factory.mktemp("exported")
    return run_exporters(write_model(folder / "source", BLOCKY, soften), folder, *export.RECIPES)


def read_checkpoint(folder, change=None, tensors=None, **settings):
    """What a CPU's loader is given, after `change` to the tensors and with other `settings`."""
    config = json.loads((folder / "config.json").read_text())
    reader = reader_for({**config["quantization_config"], **settings})
    with naming_format(reader):
        reader.check()
    tensors = dict(tensors or read_tensors(folder))
    if change:
        change(tensors)
    spec = parse_spec(config)
    return dict(read_matrices(reader, spec, checked_as_quantised(reader, spec, tensors.items())))
