import json

import pytest
import torch

from sglang_cohere import parse_spec, read_config
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.twin import download_source, source_of, write_twin
from sglang_cohere.weights.cache import new_folder
from support.models import write_llama
from support.parity import prompt


def test_twin_computes_its_source_in_transformers(tmp_path):
    source = write_llama(tmp_path / "llama")
    write_twin(source, tmp_path / "twin")
    twin = Reference(tmp_path / "twin")
    assert type(twin.model).__name__ == "Cohere2ForCausalLM"
    expected = Reference(source).logprobs(prompt(50))
    torch.testing.assert_close(twin.logprobs(prompt(50)), expected, atol=1e-4, rtol=0)


def test_lean_twin_keeps_its_sources_width_and_name_and_is_no_reference(tmp_path):
    write_twin(write_llama(tmp_path / "llama"), tmp_path / "twin", lean=True, source_name="a/b")
    spec = parse_spec(read_config(str(tmp_path / "twin")))
    assert (spec.hidden_size, spec.heads, len(spec.layers)) == (48, 6, 4)
    assert (source_of(tmp_path / "twin"), source_of(tmp_path / "llama")) == ("a/b", None)
    with pytest.raises(ValueError, match="transformers ignores the rms_norm_eps"):
        Reference(tmp_path / "twin")


def test_sharing_a_start_between_prompts_does_not_change_the_reference(tmp_path):
    write_twin(write_llama(tmp_path / "llama"), tmp_path / "twin")
    reference = Reference(tmp_path / "twin", sliding_window=8)
    prompts = [prompt(30) + prompt(n, seed=1) for n in (1, 5, 20)]
    expected = [reference.logprobs(ids)[-1] for ids in prompts]
    torch.testing.assert_close(list(reference.next_logprobs(prompts)), expected, atol=1e-4, rtol=0)


def test_source_that_has_no_twin_is_refused(tmp_path):
    with pytest.raises(ValueError, match="tied head"):
        write_twin(write_llama(tmp_path / "llama", tied=False), tmp_path / "twin")


def test_interrupted_build_leaves_nothing(tmp_path):
    def interrupted_build():
        with new_folder(tmp_path / "twin") as staging:
            (staging / "config.json").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_build()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lacking", ["model.safetensors", "second.safetensors"])
def test_interrupted_download_is_not_taken_for_the_source(tmp_path, monkeypatch, lacking):
    for name in ["config.json", "first.safetensors"]:
        (tmp_path / name).touch()
    if lacking == "second.safetensors":
        index = {"weight_map": {"a": "first.safetensors", "b": lacking}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(
        "sglang_cohere.evals.twin.hf_hub_download", lambda _, name, **__: tmp_path / name
    )
    with pytest.raises(OSError, match=f"lacks {lacking}"):
        download_source("some/model")
