"""The tokenizer that SGLang loads for a Cohere checkpoint."""

import json

import psutil
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from sglang_cohere.cpu.memory import release_freed_memory
from support.host.stock import mended_at
from support.host.stock_engine import TINY, Engine
from support.models import write_config

_FIXES = "hf_transformers.tokenizer.get_tokenizer"
_NUMBER = "90817263"


def grouping_digits_in_threes():
    tokenizer = Tokenizer(models.BPE())
    threes = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([threes, pre_tokenizers.ByteLevel(False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator([_NUMBER], trainers.BpeTrainer(show_progress=False))
    return tokenizer


def save(folder, tokenizer):
    tokenizer.save(str(write_config(folder, TINY) / "tokenizer.json"))
    config = {"tokenizer_class": "CohereTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    from sglang.srt.managers.detokenizer_manager import get_tokenizer

    return get_tokenizer(str(folder))


@mended_at(_FIXES)
def test_numbers_are_split_into_digits_whatever_tokenizer_json_says(tmp_path):
    saved = grouping_digits_in_threes()
    assert saved.encode(_NUMBER).tokens == ["90", "817", "263"]
    assert load(save(tmp_path, saved)).tokenize(_NUMBER) == list(_NUMBER)


@mended_at(_FIXES)
def test_accent_of_an_added_token_is_garbled(tmp_path):
    saved = grouping_digits_in_threes()
    saved.add_tokens(["Zürich"])
    tokenizer = load(save(tmp_path, saved))
    assert tokenizer.decode(tokenizer.convert_tokens_to_ids(["Zürich"])) == "Z\ufffdrich"


@mended_at(_FIXES)
def test_freed_memory_stays_in_the_process_after_a_tokenizer_is_loaded(tmp_path):
    # As after parsing a large vocabulary, the freed blocks lie between some that are in use.
    blocks = [b"x" * size for size in [2**15] * 2**11]
    _held = blocks[::32]
    del blocks
    load(save(tmp_path, grouping_digits_in_threes()))
    before = psutil.Process().memory_info().rss
    release_freed_memory()
    assert before - psutil.Process().memory_info().rss > 2**25


@mended_at("managers.tokenizer_manager.TokenizerManager._validate_one_request")
def test_prompt_that_begins_with_bos_gets_a_second_one(tmp_path):
    engine = Engine(tmp_path)
    tokenizer = engine.manager.tokenizer
    reply = engine.generate(
        text=f"{tokenizer.bos_token}a", return_logprob=True, logprob_start_len=0
    )
    prompt = [token for _, token, _ in reply.json()["meta_info"]["input_token_logprobs"]]
    assert prompt[:2] == [tokenizer.bos_token_id] * 2
