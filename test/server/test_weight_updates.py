"""What RL trainers do: start with no weights, send them by name, and read them back."""

import base64
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import StartError, serve
from support.emulated_gpu import emulating
from support.models import COMMAND_R, GPU_SHAPED, MOE, soften, write_model
from support.parity import INT4_MEAN_ERROR, ask, assert_parity, errors, prompt
from support.servers import serving

ON_GPU = ["--attention-backend", "triton", "--skip-server-warmup"]
GPU_MOE = {**MOE, **{key: GPU_SHAPED[key] for key in GPU_SHAPED if key.startswith(("num", "head"))}}
DEVICES = ["cpu", "emulated gpu"]


def serving_on(device, path, *flags):
    if device == "cpu":
        return serving(path, "float32", *flags)
    return serving(path, "float32", *ON_GPU, *flags, env=emulating())


def update(server, tensors, ranks=1, **fields):
    payload = base64.b64encode(pickle.dumps(list(tensors))).decode()
    server.post("/begin_weight_update", {})
    body = {"serialized_named_tensors": [payload] * ranks, **fields}
    assert server.post("/update_weights_from_tensor", body)["success"]
    server.post("/end_weight_update", {})


def as_sglang_holds_them(tensors, rank=0, ranks=1):
    """One rank's parameters in SGLang's own dense class, for a model with one KV head."""
    held = {}
    for name, tensor in tensors.items():
        if "embed_tokens" in name or "lm_head" in name:
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % 64))
        if tensor.dim() == 2 and not name.endswith(
            ("k_proj.weight", "v_proj.weight", "k_norm.weight")
        ):
            tensor = tensor.chunk(ranks, int("o_proj" in name or "down_proj" in name))[rank]
        held[name] = tensor.contiguous()
    for merged, parts in (("qkv", "qkv"), ("gate_up", ("gate", "up"))):
        for name in [name for name in held if f".{parts[0]}_proj" in name]:
            pieces = [held.pop(name.replace(f".{parts[0]}_proj", f".{p}_proj")) for p in parts]
            held[name.replace(f".{parts[0]}_proj", f".{merged}_proj")] = torch.cat(pieces)
    return held


def with_first_layer_joined(held):
    """The first release saved a GPU's layers as these two matrices."""
    for joined, parts in (("in", ("qkv", "gate_up")), ("out", ("o", "down"))):
        names = f"self_attn.{parts[0]}_proj", f"mlp.{parts[1]}_proj"
        pieces = [held.pop(f"model.layers.0.{name}.weight") for name in names]
        held[f"model.layers.0.joined_{joined}.weight"] = torch.cat(pieces, int(joined == "out"))
    return held


def assert_reads_back(served, tensors):
    for name, tensor in tensors.items():
        for count in (3, 1000):
            rows = served.server.post(
                "/get_weights_by_name", {"name": name, "truncate_size": count}
            )
            assert torch.equal(torch.tensor(rows), tensor[:count].float()), name


@pytest.mark.parametrize("device", DEVICES)
def test_dummy_start_serves_the_weights_that_arrive_in_buckets_or_directly(tmp_path, device):
    path = write_model(tmp_path, GPU_SHAPED)
    tensors = dict(read_tensors(path))
    with serving_on(device, path, "--load-format", "dummy") as served:
        for bucket in (list(tensors.items())[:5], list(tensors.items())[5:]):
            update(served.server, bucket)
        assert_parity(served, ask(served.server, [prompt(12)], 2))
        assert_reads_back(
            served, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
        )

        negated = {name: -tensor for name, tensor in tensors.items()}
        update(served.server, negated.items(), load_format="direct")
        assert_reads_back(served, negated)
        update(served.server, as_sglang_holds_them(tensors).items(), load_format="direct")
        assert_parity(served, ask(served.server, [prompt(13)], 2))
        with pytest.raises(RequestError, match="400"):
            served.server.post("/get_weights_by_name", {"name": "model.layers.9.mlp.weight"})


def test_update_whose_head_differs_from_its_tied_embedding_changes_nothing(staged, tmp_path):
    untied = {name: -tensor for name, tensor in read_tensors(staged.path)}
    untied["lm_head.weight"] = -untied["model.embed_tokens.weight"]
    shutil.copy(staged.path / "config.json", tmp_path)
    save_file(untied, tmp_path / "model.safetensors")
    with pytest.raises(RequestError, match=r"400.*nothing has changed.*lm_head\.weight differs"):
        staged.server.post("/update_weights_from_disk", {"model_path": str(tmp_path)})
    with pytest.raises(RequestError, match=r"400.*lm_head\.weight differs"):
        update(staged.server, untied.items(), ranks=2)
    staged.server.post("/end_weight_update", {})
    assert_parity(staged, ask(staged.server, [prompt(12)], 2))


def test_dummy_start_in_int4_rounds_the_weights_that_arrive(tmp_path):
    path = write_model(tmp_path, SMALL, soften)
    with serving(path, "float32", "--load-format", "dummy", "--quantization", "int4") as served:
        assert "no weights to calibrate on" in served.server.log
        update(served.server, read_tensors(path))
        replies = ask(served.server, [prompt(40)], prompt_logprobs=True)
    assert errors(served.reference, replies).mean() < INT4_MEAN_ERROR


@pytest.mark.parametrize("device", DEVICES)
def test_sharded_state_of_sglangs_own_class_or_our_first_release_loads_on_two_ranks(
    tmp_path, device
):
    config = {**COMMAND_R, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    source = write_model(tmp_path / "source", {**config, "num_hidden_layers": 2})
    tensors = dict(read_tensors(source))
    path = shutil.copytree(source, tmp_path / "state", ignore=shutil.ignore_patterns("model*"))
    for rank in range(2):
        file = path / f"model-rank-{rank}-part-0.safetensors"
        save_file(with_first_layer_joined(as_sglang_holds_them(tensors, rank, 2)), file)
    with serving_on(device, path, "--load-format", "sharded_state", "--tp-size", 2) as served:
        served.path = source
        assert_parity(served, ask(served.server, [prompt(12)], 2))
        assert_reads_back(served, tensors)
        update(served.server, [("model.norm.weight", tensors["model.norm.weight"])], ranks=2)
    if device == "cpu":
        flags = ["--load-format", "sharded_state"]
        with pytest.raises(StartError, match="has shape"), serve(path, *flags):
            pass


@pytest.mark.parametrize("device", DEVICES)
def test_experts_are_read_back_from_the_rank_that_holds_them(tmp_path, device):
    path = write_model(tmp_path, GPU_MOE)
    with serving_on(device, path, "--tp-size", 2, "--ep-size", 2) as served:
        assert_reads_back(served, {n: t for n, t in read_tensors(path) if ".layers.1." in n})


def test_vision_tower_is_read_back(seeing):
    stored = dict(read_tensors(seeing.path))
    name = "vision_tower.encoder.layers.1.mlp.fc1.weight"
    assert_reads_back(seeing, {name: stored[f"model.{name.replace('.', '.vision_model.', 1)}"]})
