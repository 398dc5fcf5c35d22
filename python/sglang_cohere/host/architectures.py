"""Which models are ours."""

from typing import Any

# The values of --model-impl under which our classes serve.
OUR_IMPLEMENTATIONS = ("auto", "sglang")
# Each class, and its module in `models`.
ARCHITECTURES = {
    "CohereForCausalLM": "cohere2",
    "Cohere2ForCausalLM": "cohere2",
    "Cohere2MoeForCausalLM": "cohere2",
    "EagleCohereForCausalLM": "eagle",
    "Cohere2VisionForConditionalGeneration": "vision",
    "AyaVisionForConditionalGeneration": "vision",
    "CohereCompassForConditionalGeneration": "compass",
}


def is_ours(hf_config: Any) -> bool:
    return any(name in ARCHITECTURES for name in hf_config.architectures or ())
