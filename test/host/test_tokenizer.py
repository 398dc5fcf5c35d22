import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.host.launch.tokenizer import load_tokenizer
from support.external.published import coheres_tokenizer
from support.host.resolving import freed_bytes_after_tokenizer, in_fresh_process, tokenize
from support.models import write_config

TEXTS = ["90817263", "It opened in 1987."]
BOS = "<BOS_TOKEN>"


def save(folder, tokenizer):
    write_config(folder, SMALL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "CohereTokenizerFast", "add_bos_token": True, "bos_token": BOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("text", TEXTS)
def test_digits_are_grouped_as_tokenizer_json_says(tmp_path, text):
    tokenizer = Tokenizer(models.BPE())
    threes = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([threes, pre_tokenizers.ByteLevel(False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(special_tokens=[BOS]))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    path = save(tmp_path, tokenizer)
    assert tokenize(path, text, plugin=True) == tokenizer.encode(text).ids
    assert tokenize(path, text, plugin=False) != tokenizer.encode(text).ids


def test_coheres_tokenizer_keeps_its_ids_and_one_bos(tmp_path):
    tokenizer = Tokenizer.from_str(coheres_tokenizer())
    text = "In 1987, café.\nAnswer:"
    expected = [5, *tokenizer.encode(text, add_special_tokens=False).ids]
    assert tokenize(save(tmp_path, tokenizer), text, plugin=True) == expected


def test_loading_coheres_tokenizer_leaves_no_freed_memory_behind(tmp_path):
    path = str(save(tmp_path, Tokenizer.from_str(coheres_tokenizer())))
    assert in_fresh_process(freed_bytes_after_tokenizer, path, plugin=True) < 30e6
    assert in_fresh_process(freed_bytes_after_tokenizer, path, plugin=False) > 100e6


def test_tokenizer_json_that_cannot_be_fetched_is_an_error(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("the cache cannot be read")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    members = {"name_or_path": "some/model", "__init__": lambda *_: None}
    with pytest.raises(PermissionError):
        load_tokenizer(type("CohereTokenizer", (), members), "some/model")


@pytest.mark.parametrize("serves_cohere", [True, False])
def test_generic_tokenizer_is_shared_only_for_a_cohere_model(tmp_path, serves_cohere):
    Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
    stock = PreTrainedTokenizerFast.from_pretrained
    first = load_tokenizer(stock, str(tmp_path), serves_cohere=serves_cohere)
    second = load_tokenizer(stock, str(tmp_path))
    assert (first.backend_tokenizer is second.backend_tokenizer) == serves_cohere


def test_tokenizer_is_parsed_once_until_its_files_change(tmp_path):
    def save_words(*words):
        vocabulary = {word: index for index, word in enumerate((BOS, *words))}
        return str(save(tmp_path, Tokenizer(models.BPE(vocabulary, []))))

    path = save_words("a", "b")
    first, second = (load_tokenizer(AutoTokenizer.from_pretrained, path) for _ in range(2))
    assert first.backend_tokenizer is second.backend_tokenizer
    first.chat_template = "changed"
    assert second.chat_template is None
    edited = load_tokenizer(AutoTokenizer.from_pretrained, save_words("b", "a"))
    assert (first.convert_tokens_to_ids("a"), edited.convert_tokens_to_ids("a")) == (1, 2)
