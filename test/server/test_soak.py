import pytest

from harness.soak.command import faults_of, main
from harness.soak.model import SoakModel
from sglang_cohere import read_results

HEALTHY = {"minutes": 30, "counts": {"retracted": 1}, "held_slots": [0, 0]}
HEALTHY |= {"times_seen_full": {"global": 1, "sliding": 1}, "resident_mib": [900] + [1000] * 5}


def test_a_minute_of_overload_has_no_fault(tmp_path):
    status = main(["--minutes", "1", "--json", str(tmp_path / "soak.json")])
    (result,) = read_results(tmp_path / "soak.json")
    assert (result["faults"], status) == ([], 0)
    assert {"adapter", "bad", "checked", "dropped", "image", "prefix hit"} <= set(result["counts"])


@pytest.mark.slow
def test_overload_with_a_prompt_cache_and_a_restart_has_no_fault(tmp_path):
    status = main(["--minutes", "2", "--restarts", "1", "--json", str(tmp_path / "soak.json")])
    (result,) = read_results(tmp_path / "soak.json")
    assert (result["faults"], status, result["counts"]["restored"] > 0) == ([], 0, True)


def test_answer_from_the_wrong_adapter_or_window_would_be_noticed(tmp_path):
    model = SoakModel(tmp_path)
    text = "Some words. " * 9
    prompt = model.processor(text=text)["input_ids"][0]
    logprob, token = model.references["first"].logprobs(prompt)[-1].max(0)
    reply = {"output_token_logprobs": [[float(logprob), int(token), None]]}
    assert model.largest_error(text, [], "first", reply) < 1e-5
    assert model.largest_error(text, [], "second", reply) > 0.01
    with model.references["first"].with_window(47):
        assert model.largest_error(text, [], "first", reply) > 1e-3


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"held_slots": [0, 1]}, "KV slots are still held"),
        (
            {"resident_mib": [900, 1000, 1005, 1010, 1015, 1020]},
            "Memory grew from 1000 to 1020 MiB",
        ),
        ({"counts": {}}, "No request was retracted"),
        ({"times_seen_full": {"global": 0, "sliding": 9}}, "A pool never filled"),
    ],
)
def test_leak_or_a_run_that_proves_nothing_is_a_fault(change, fault):
    assert faults_of(HEALTHY) == []
    assert faults_of(HEALTHY | change) == [fault]
