"""What the scheduler tells a client about a broken request. The HTTP process recognises it."""

from typing import Any

NOT_FINITE = "The model's logits for this request are not finite."


def explain_not_finite(dtype: Any) -> str:
    cause = "Its weights may be damaged, or the request's embeddings or penalties too large."
    if str(dtype) == "torch.float16":
        cause = "An activation may be too large for float16: start with --dtype bfloat16."
    return f"{NOT_FINITE} {cause}"
