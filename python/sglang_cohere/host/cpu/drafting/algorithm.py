"""Our drafting, as speculative algorithms that SGLang knows by name.

Under one of SGLang's own names it would size a KV pool for the draft model, relay the state of its
GPU workers, and refuse `min_p`.
"""

import functools
from typing import Any


def offer_algorithms(_cls: type, name: str | None) -> None:
    """Registers the algorithms in whichever process first asks for one.

    Why: SGLang's registry cannot be imported yet when the platform is made.
    Remove when: a platform is called once in every process, after SGLang's imports.
    """
    _register()


@functools.cache
def _register() -> None:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_registry import CustomSpecAlgo

    class Chains(CustomSpecAlgo):
        """The scheduler treats each as NGRAM, since the worker keeps all of a draft's state."""

        def is_ngram(self) -> bool:
            return True

        def has_draft_kv(self) -> bool:
            return False

        def has_draft_model(self) -> bool:
            return False

    # Otherwise SGLang warns of a deprecated kind of worker. Overlap is off on a CPU anyway.
    options = {"supports_overlap": True, "spec_class": Chains}
    for flag in ("NGRAM", "STANDALONE", "EAGLE"):
        SpeculativeAlgorithm.register(f"CPU_{flag}", **options)(_worker_class)


def _worker_class(_server_args: Any) -> type:
    from sglang_cohere.host.cpu.drafting.worker import ChainWorker

    return ChainWorker
