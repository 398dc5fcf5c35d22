"""Settings files as editors and Windows save them, through the launcher's own steps."""

import json

import pytest

from sglang_cohere.evals.random_model import SMALL
from support.host.resolving import hub_requests, in_fresh_process, resolve
from support.models import write_config, write_model

TEXT = json.dumps(dict(SMALL), indent="\t")


def test_config_with_windows_line_ends_gives_the_same_model(tmp_path):
    clean = resolve(write_config(tmp_path, SMALL))["config"]
    (tmp_path / "config.json").write_bytes(f"\n{TEXT}\n\n".replace("\n", "\r\n").encode())
    assert resolve(tmp_path)["config"] == clean


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("utf-8-sig"), "has a byte order mark"),
        (TEXT.encode("utf-16"), ".*is in UTF-16"),
        (TEXT.replace("{", '{"note": "é",', 1).encode("cp1252"), "is not Unicode"),
        (TEXT.replace("\n}", ",\n}").encode(), r"is not JSON: .*line \d+"),
    ],
    ids=["bom", "utf-16", "cp1252", "trailing comma"],
)
def test_file_that_transformers_cannot_read_is_named_with_the_cause(tmp_path, name, content, cause):
    (write_config(tmp_path, SMALL) / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        resolve(tmp_path)


@pytest.mark.parametrize("model", ["folder", "some/model"])
def test_checkpoint_on_this_machine_adds_no_request_to_the_hub(tmp_path, model):
    commit = "a" * 40
    cached = tmp_path / "models--some--model"
    for folder in (tmp_path / "folder", cached / "snapshots" / commit):
        write_model(folder, SMALL)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    ours, stock = (in_fresh_process(hub_requests, model, str(tmp_path), on) for on in (True, False))
    assert set(ours) <= set(stock)
    assert len(ours) <= len(stock)
