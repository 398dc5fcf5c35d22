import json

import pytest
import torch
from safetensors.torch import load_file

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.speculators import ensure_dflash_folder
from support.drafts import DflashDraft
from support.host.resolving import resolve
from support.models import write_config

HEAD = {**SMALL, "architectures": ["EagleCohereForCausalLM"]}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.mark.parametrize(
    ("target", "draft", "flags", "message"),
    [
        (SMALL, HEAD, ["STANDALONE"], "is an EAGLE head. Use --speculative-algorithm EAGLE"),
        (SMALL, SMALL, ["EAGLE"], "is a whole model. Use --speculative-algorithm STANDALONE"),
        (SMALL, {**SMALL, "vocab_size": 400}, ["STANDALONE"], "vocab_size of 400"),
        (SMALL, {**HEAD, "hidden_size": 64}, ["EAGLE"], "hidden_size of 64"),
        (LLAMA, SMALL, ["STANDALONE"], "needs one of Cohere's models"),
        (SMALL, LLAMA, ["EAGLE3"], "is NGRAM, STANDALONE, EAGLE or NONE"),
        (SMALL, SMALL, ["STANDALONE", "--speculative-eagle-topk", 4], "eagle-topk does not apply"),
        (SMALL, SMALL, ["STANDALONE", "--speculative-num-draft-tokens", 1], "at least 2"),
        (HEAD, SMALL, ["NGRAM"], "only drafts"),
        (LLAMA, SMALL, ["NGRAM", "--enable-watermark"], "--enable-watermark"),
        (LLAMA, SMALL, ["NGRAM", "--attention-backend", "torch_native"], "--attention-backend"),
    ],
)
def test_pair_that_cannot_work_is_refused_with_the_remedy(tmp_path, target, draft, flags, message):
    path = write_config(tmp_path / "draft", draft)
    flags = ["--speculative-draft-model-path", path, "--speculative-algorithm", *flags]
    with pytest.raises(ValueError, match=message):
        resolve(write_config(tmp_path / "model", target), *flags)


def test_draft_model_with_no_algorithm_is_not_dropped_in_silence(tmp_path):
    path = write_config(tmp_path, SMALL)
    with pytest.raises(ValueError, match="needs --speculative-algorithm"):
        resolve(path, "--speculative-draft-model-path", path)


@pytest.mark.parametrize(
    ("algorithm", "draft"), [("NGRAM", SMALL), ("STANDALONE", SMALL), ("EAGLE", HEAD)]
)
def test_server_names_the_algorithm_that_was_asked_for(tmp_path, algorithm, draft):
    flags = ["--speculative-draft-model-path", write_config(tmp_path / "draft", draft)]
    resolved = resolve(write_config(tmp_path, SMALL), *flags, "--speculative-algorithm", algorithm)
    assert resolved["algorithm"] == f"CPU_{algorithm}"


@pytest.mark.usefixtures("own_cache")
def test_dflash_drafts_small_vocabulary_lands_on_the_models_tokens(tmp_path):
    source = DflashDraft(tmp_path / "draft", SMALL).path
    folder = ensure_dflash_folder(source, 4)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    assert head.any(1).nonzero().flatten().tolist() == list(range(10, 40, 2))
    assert torch.equal(head[12], load_file(source / "model.safetensors")["lm_head.weight"][1])

    config = source / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n"
    )
    assert ensure_dflash_folder(source, 4) == folder
    with pytest.raises(CheckpointError, match="the model has 1 layers"):
        ensure_dflash_folder(source, 1)
