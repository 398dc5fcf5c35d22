"""The vision models through the stock launcher, against transformers and its processors."""

import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.pictures import data_url, picture, saved
from sglang_cohere.evals.reference import Reference
from support.checkpoints.exported import make_adapters
from support.checkpoints.rearranged import with_tower
from support.emulated_gpu import assert_real_loop, emulating
from support.images import ask_about, assert_sees, image_errors
from support.models import (
    AYA_VISION,
    COMMAND_A_PLUS,
    COMMAND_A_VISION,
    GPU_SHAPED,
    WINDOW,
    soften,
    write_model,
)
from support.parity import BFLOAT16_MEAN_ERROR, INT4_MEAN_ERROR, INT8_MEAN_ERROR, assert_matches
from support.servers import CHUNK, serving

slow = pytest.mark.slow


@pytest.mark.parametrize("size", [(1, 1), (30, 20), (150, 40), (33, 170), (400, 300)], ids=str)
def test_tiles_and_logprobs_match_at_any_aspect_ratio(seeing, size):
    assert_sees(seeing, "Look: {} What is it?", [picture(*size)])


def test_text_alone_matches_through_the_experts(seeing):
    assert_matches(seeing)


def test_parity_fails_when_the_window_is_off_by_one(seeing):
    reply = assert_sees(seeing, "{} and then?", [image := picture(60, 30)])
    for window in (WINDOW - 1, WINDOW + 1):
        wrong = seeing.reference_with(sliding_window=window)
        assert image_errors(seeing, reply, [image], wrong).max() > 0.1


def test_several_images_in_several_requests_at_once_match(seeing):
    images = [[picture(70, 30, seed), picture(20, 50, seed + 10)] for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(
            lambda two: ask_about(seeing, "{}{} or", list(map(data_url, two))), images
        )
    for reply, two in zip(replies, images, strict=True):
        assert image_errors(seeing, reply, two).max() < 1e-3


def test_prefix_cache_tells_two_images_apart_and_keeps_each(seeing):
    text = "The same words. {} The same words again."
    cached = [
        assert_sees(seeing, text, [picture(90, 40, seed)])["cached_tokens"] for seed in (5, 6, 5)
    ]
    assert cached[1] <= len("The same words. ") + 2 < 50 < cached[2]


def test_repeated_image_is_not_encoded_again(seeing, tmp_path):
    def tiles_embedded(text):
        settings = {"output_dir": str(tmp_path / text), "activities": ["CPU"], "with_stack": False}
        seeing.server.text("/start_profile", settings)
        assert_sees(seeing, text + "{}", [picture(64, 64, seed=77)])
        seeing.server.text("/stop_profile", {})
        trace = json.loads(gzip.decompress(min((tmp_path / text).glob("*.gz")).read_bytes()))
        return sum(event["name"] == "aten::unfold" for event in trace["traceEvents"])

    assert tiles_embedded("first") > 0
    assert tiles_embedded("other words") == 0


@pytest.mark.parametrize(
    ("fields", "tiles"), [({"detail": "low"}, 1), ({"max_dynamic_patch": 2}, 2)]
)
def test_request_may_lower_the_tile_count(seeing, fields, tiles):
    image = picture(200, 100)
    assert_sees(seeing, "{}?", [image], [{"url": data_url(image), **fields}], max_patches=tiles)


def test_rotated_jpeg_is_seen_upright(seeing):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(picture(90, 40), "JPEG", exif=exif)
    upright = Image.open(io.BytesIO(data)).transpose(Image.Transpose.ROTATE_270)
    assert_sees(seeing, "{}?", [upright], [data_url(data)])


@pytest.mark.parametrize(
    ("text", "sources", "message"),
    [
        ("{}", [data_url(b"not an image")], "Image 1 .*not an image"),
        (
            "{}{}",
            [data_url(picture(9, 9)), data_url(saved(picture(99, 99))[:300])],
            "Image 2 .*cut off",
        ),
        ("{}", [data_url(Image.new("1", (9500, 9500)))], "80,000,000 pixels"),
        ("{}", ["data:image/png;base64,@@"], "Image 1 "),
        ("{}{}", [data_url(picture(9, 9))], "1 images, but its prompt has 2"),
        ("none", [data_url(picture(9, 9))], "1 images, but its prompt has 0"),
        ("{}" * 60, [data_url(picture(400, 300))] * 60, "images alone take more"),
        ("{}" * 201, [data_url(picture(1, 1))] * 201, "the limit is 200"),
    ],
    ids=["text", "cut off", "huge", "base64", "too few", "too many", "too long", "past the limit"],
)
def test_bad_image_gets_a_400_and_the_server_carries_on(seeing, text, sources, message):
    with pytest.raises(RequestError, match=f"400.*{message}"):
        ask_about(seeing, text, sources)
    assert_sees(seeing, "{}", [picture(9, 9)])


TWO_IMAGES = ("A {} and a {}: which?", [picture(100, 40), picture(20, 20)])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=slow)])
@pytest.mark.parametrize("config", [COMMAND_A_VISION, AYA_VISION], ids=["Command A", "Aya"])
def test_dense_vision_model_matches(tmp_path, config, dtype):
    path = write_model(tmp_path, config, soften if dtype == "bfloat16" else None)
    with serving(path, dtype, "--chunked-prefill-size", CHUNK) as served:
        assert f"models.vision.{config['architectures'][0]}" in served.server.log
        assert served.server.memory_usage()["token_capacity_swa"]
        assert_sees(served, *TWO_IMAGES)
        assert_matches(served)


@slow
@pytest.mark.parametrize("flag", ["--tp-size", "--pp-size"])
def test_vision_model_matches_on_two_ranks(tmp_path, flag):
    with serving(write_model(tmp_path, AYA_VISION), "float32", flag, 2) as served:
        assert_sees(served, *TWO_IMAGES)


@pytest.mark.parametrize(
    ("backend", "ranks", "prefill"),
    [pytest.param("triton", 2, "disabled", marks=slow), ("fa3", 1, "breakable")],
)
def test_vision_model_matches_on_sglangs_layers_as_on_a_gpu(tmp_path, backend, ranks, prefill):
    """SGLang gives a vision model a prefill graph only when it is asked to."""
    path = write_model(tmp_path / "model", {**COMMAND_A_VISION, "text_config": GPU_SHAPED})
    flags = ["--attention-backend", backend, "--skip-server-warmup", "--tp-size", ranks]
    flags += ["--cuda-graph-backend-prefill", prefill, "--chunked-prefill-size", 32]
    with serving(path, "float32", *flags, env=emulating()) as served:
        assert_sees(served, "{}?", [picture(50, 20)])
        assert_real_loop(served.server, "Decode", *["Prefill"] * (prefill != "disabled"))


@slow
@pytest.mark.parametrize(("width", "bound"), [("int8", INT8_MEAN_ERROR), ("int4", INT4_MEAN_ERROR)])
def test_vision_model_stays_close_when_rounded_while_loading(tmp_path, width, bound):
    path = write_model(tmp_path, COMMAND_A_VISION, soften)
    with serving(path, "bfloat16", "--quantization", width) as served:
        reply = ask_about(served, TWO_IMAGES[0], list(map(data_url, TWO_IMAGES[1])))
    assert image_errors(served, reply, TWO_IMAGES[1]).mean() < bound


def test_adapter_of_the_text_model_equals_its_merged_weights(tmp_path):
    path = make_adapters(write_model(tmp_path, COMMAND_A_VISION))
    flags = ["--lora-paths", f"halves={path / 'halves'}", "--lora-target-modules", "all"]
    with serving(path, "float32", *flags) as served:
        text = served.processor.image_token + " and?"
        image = picture(60, 30)
        fields = {"return_logprob": True, "top_logprobs_num": 5, "lora_path": "halves"}
        reply = served.server.generate(text, 8, image_data=[data_url(image)], **fields)["meta_info"]
    reply["text"] = text
    assert image_errors(served, reply, [image], Reference(path / "halves-merged")).max() < 1e-3
    assert image_errors(served, reply, [image]).max() > 0.1


@pytest.mark.parametrize("recipe", [pytest.param("awq", marks=slow), "bnb-nf4"])
def test_quantised_text_model_loads_beside_a_tower_that_its_settings_do_not_mention(
    exported, tmp_path, recipe
):
    values = with_tower(exported / f"{recipe}-values", tmp_path / "values")
    with serving(with_tower(exported / recipe, tmp_path / "model"), "bfloat16") as served:
        served.reference = Reference(values)
        assert_sees(served, *TWO_IMAGES)


@slow
def test_override_reaches_the_text_model(tmp_path):
    changes = {"logit_scale": 0.125, "sliding_window": WINDOW - 1}
    flags = ["--json-model-override-args", json.dumps({"text_config": changes})]
    with serving(write_model(tmp_path, AYA_VISION), "float32", *flags, **changes) as served:
        assert_sees(served, *TWO_IMAGES)


@slow
def test_vision_model_with_experts_stays_close_in_bfloat16_with_drafts_on(tmp_path):
    path = write_model(tmp_path, COMMAND_A_PLUS, soften)
    with serving(path, "bfloat16", "--speculative-algorithm", "NGRAM") as served:
        reply = ask_about(served, TWO_IMAGES[0], list(map(data_url, TWO_IMAGES[1])), 40)
    assert image_errors(served, reply, TWO_IMAGES[1]).median() < BFLOAT16_MEAN_ERROR
