"""Checkpoints whose layout is another tool's, served against the plain copy."""

import json
import shutil

from sglang_cohere.evals.checkpoint import read_tensors, write_checkpoint
from sglang_cohere.evals.pictures import data_url, picture
from sglang_cohere.evals.random_model import SMALL
from support.images import image_errors
from support.models import AYA_VISION, write_model
from support.parity import ask, assert_parity, prompt
from support.servers import serving

WITHOUT_WEIGHTS = shutil.ignore_patterns("model*")


def test_text_model_as_mlx_vlm_saves_it(tmp_path):
    source = write_model(tmp_path / "source", SMALL)
    path = shutil.copytree(source, tmp_path / "saved", ignore=WITHOUT_WEIGHTS)
    renamed = ((f"language_model.{name}", tensor) for name, tensor in read_tensors(source))
    write_checkpoint(path, {**SMALL, "text_config": {}, "vision_config": {}}, renamed)
    with serving(path, "float32") as served:
        served.path = source
        assert_parity(served, ask(served.server, [prompt(40)]))


def test_aya_vision_with_mlx_vlms_processor_class_and_a_top_level_override(tmp_path):
    source = write_model(tmp_path / "source", AYA_VISION)
    path = shutil.copytree(source, tmp_path / "saved")
    for file in (*path.glob("*processor_config.json"), path / "tokenizer_config.json"):
        settings = json.loads(file.read_text()) | {"processor_class": "AyaVisionOutputProcessor"}
        file.write_text(json.dumps(settings))
    flags = ["--json-model-override-args", '{"sliding_window": 5}']
    with serving(path, "float32", *flags, sliding_window=5) as served:
        served.path = source
        text = served.processor.image_token + " and?"
        image = picture(60, 30)
        fields = {"return_logprob": True, "top_logprobs_num": 5, "image_data": [data_url(image)]}
        reply = served.server.generate(text, 8, **fields)["meta_info"] | {"text": text}
    assert image_errors(served, reply, [image]).max() < 1e-3
    assert (
        image_errors(served, reply, [image], served.reference_with(sliding_window=9)).max() > 0.01
    )
