"""The hooks that wait until a Cohere model is built, so that other models never load them."""

from sglang.srt import platforms
from sglang.srt.runtime_context import get_device, get_spec

from sglang_cohere.host import hooks
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.host.scheduler import embeddings, ngram_chains, speculation


def attach_for(runtime: Runtime) -> None:
    wanted = [*embeddings.HOOKS, *speculation.ROW_HOOKS]
    if runtime.lora:
        from sglang_cohere.host.scheduler import lora

        wanted += lora.HOOKS + (lora.CPU_HOOKS if get_device().device == "cpu" else ())
    flags = get_spec()
    wants_chains = flags.speculative_algorithm == "NGRAM" and flags.speculative_eagle_topk == 1
    if wants_chains and not platforms.current_platform.get_speculative_worker_cls("NGRAM"):
        wanted += ngram_chains.HOOKS
    hooks.attach_now(*wanted)
