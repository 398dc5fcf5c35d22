import json

import pytest

from sglang_cohere.cli.main import run
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.weights.quantization import fewest_bits, method_of, stored_quantization
from support.models import write_config

FOUR_BITS = {"bits": 4, "group_size": 64}
GPTQ = {"quant_method": "gptq", **FOUR_BITS}
# Where each tool leaves its settings: config keys, further files, and the method that they name.
PLACES = [
    ({"quantization_config": GPTQ}, {}, "gptq"),
    ({"quantization": FOUR_BITS}, {}, "mlx"),
    ({"compression_config": {"quant_method": "compressed_tensors"}}, {}, "compressed-tensors"),
    (
        {"quantization_config": None, "text_config": {**SMALL, "quantization_config": GPTQ}},
        {},
        "gptq",
    ),
    ({}, {"quantize_config.json": FOUR_BITS}, "gptq"),
    ({}, {"quant_config.json": {"w_bit": 4}}, "awq"),
    ({}, {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}, "modelopt"),
]


@pytest.mark.parametrize(("keys", "files", "method"), PLACES)
@pytest.mark.parametrize("given", ["", "config.json"])
def test_plan_sees_every_quantisation_that_the_server_does(tmp_path, keys, files, method, given):
    model = str(write_config(tmp_path, {**SMALL, **keys}) / given)
    for name, settings in files.items():
        (tmp_path / name).write_text(json.dumps(settings), "utf-8-sig")
    assert method_of(stored_quantization({**SMALL, **keys}, model)) == method
    with pytest.raises(ValueError, match="is quantised already"):
        run(["plan", model, "--memory", "80", "--quantization", "fp8"])


def test_plain_checkpoint_has_no_quantisation(tmp_path):
    config = {**SMALL, "quantization_config": {}}
    assert stored_quantization(config, str(write_config(tmp_path, config))) is None


@pytest.mark.parametrize(
    ("kinds", "bits"),
    [(["Q8_0"], 8), (["Q6_K", "Q4_K"], 4), (["Q4_K", "IQ1_S"], 1), (["Q8_0", "new"], 1), ([], 1)],
)
def test_gguf_file_has_the_fewest_bits_of_its_narrowest_type(kinds, bits):
    types = {f"module{index}": kind for index, kind in enumerate(kinds)}
    assert fewest_bits({"quant_method": "gguf", "types": types}) == bits


def test_settings_file_that_is_damaged_is_named(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": ')
    with pytest.raises(ValueError, match=r"quantize_config\.json is not JSON"):
        stored_quantization(SMALL, str(tmp_path))
