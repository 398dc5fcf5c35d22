"""Batches with a bad request, and Pillow's images, on an engine with no server."""

import json
import subprocess
import sys

import pytest

from support.models import COMMAND_A_PLUS, write_model

pytestmark = pytest.mark.slow

CAUSES = {
    "too long": "tokens",
    "far too long": "far longer",
    "too long with its images": "tokens",
    "broken image": "not an image",
    "bad schema": "no such type",
    "unknown field": "colour",
    "no dictionary": "dictionary",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("offline"), COMMAND_A_PLUS)
    command = [sys.executable, "-m", "support.offline.batch", model]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


@pytest.mark.parametrize("name", CAUSES)
def test_bad_request_is_refused_with_its_index_before_any_work(found, name):
    refusal = found["refused"][name]
    assert (refusal["index"], found["begun"]) == (3, 0)
    assert "index 3" in refusal["error"]
    assert CAUSES[name] in refusal["error"]


def test_each_request_may_get_its_own_error_while_the_others_are_served(found):
    errors, replies = found["each"][: len(CAUSES)], found["each"][len(CAUSES) :]
    assert [error["index"] for error in errors] == list(range(len(CAUSES)))
    assert replies == found["good"]


def test_pillows_transparent_image_is_seen_on_white(found):
    white, transparent, black = found["logprobs"]
    assert transparent == pytest.approx(white, abs=1e-4)
    assert black != pytest.approx(white, abs=1e-3)
