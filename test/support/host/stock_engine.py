"""Stock SGLang's routes, managers and scheduler around a tiny model, all in the caller's process.

Only for the tests in test/host/stock, whose processes end with them. No port is opened.
SGLang is imported late, because pytest's own process imports this module too.
"""

import asyncio
import contextlib
import json
import os
import threading

import httpx
import torch

from sglang_cohere.evals.random_model import SMALL, write_byte_tokenizer
from support.models import write_llama, write_model

# SGLang's own Cohere class takes the size of a head from the other sizes.
TINY = {**SMALL, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"head_dim": 16, "num_hidden_layers": 2, "sliding_window_pattern": 2, "vocab_size": 320}
_ON_A_CPU = {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
_SMALL_POOL = {"max_total_tokens": 1024, "max_running_requests": 4, "mem_fraction_static": 0.95}
_ADMIN_KEY = "test"


class SchedulerStoppedError(Exception):
    """The scheduler's loop has raised, which ends a real server."""


class _StepEndedError(Exception):
    pass


def resolved(folder, **flags):
    """A launch's arguments. The model is `TINY`, unless the folder holds one."""
    from sglang.srt.server_args import ServerArgs

    if not (folder / "config.json").exists():
        write_model(folder, TINY)
    server_args = ServerArgs(**{"model_path": str(folder)} | _ON_A_CPU | _SMALL_POOL | flags)
    server_args.resolve_once()
    server_args.check_server_args()
    return server_args


def llama(folder):
    """Unlike SGLang's Cohere class, this model has a head of its own and takes embeddings."""
    write_llama(folder, tied=False)
    write_byte_tokenizer(folder, json.loads((folder / "config.json").read_text())["vocab_size"])
    return folder


def flags_of(folder, **flags):
    from sglang.srt.arg_groups.model_override_base import resolving_view

    return resolving_view(resolved(folder, **flags))


class Engine:
    def __init__(self, folder, **flags):
        from sglang.srt.entrypoints import http_server
        from sglang.srt.managers import load_snapshot
        from sglang.srt.managers.detokenizer_manager import DetokenizerManager
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.managers.tokenizer_manager import TokenizerManager
        from sglang.srt.runtime_context import SpawnRanks, publish
        from sglang.srt.server_args import PortArgs

        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "ranks").as_uri()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # SGLang would leave this file in /dev/shm.
        load_snapshot.shm_path_for = lambda *_: str(folder / "loads")
        torch.compiler.set_stance("force_eager")
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        server_args = resolved(folder, admin_api_key=_ADMIN_KEY, **flags)
        publish(server_args, role="tokenizer")
        ports = PortArgs.init_new(server_args)
        self.manager = TokenizerManager(server_args, ports)
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        self.scheduler = Scheduler(server_args, ports)
        self.runner = self.scheduler.tp_worker.model_runner
        detokenizer = DetokenizerManager(server_args, ports)
        threading.Thread(target=detokenizer.event_loop, daemon=True).start()
        info = self.scheduler.get_init_info()
        self.manager.max_req_len = info["max_req_len"]
        self.manager.max_req_input_len = info["max_req_input_len"]
        http_server.set_global_state(http_server._GlobalState(self.manager, None, info))
        transport = httpx.ASGITransport(http_server.app, raise_app_exceptions=False)
        self._client = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    def post(self, path, body=None, **options):
        return self._loop.run_until_complete(
            self._serve([self._client.post(path, json=body, **options)], batch_size=0)
        )[0]

    def administer(self, path, body=None):
        return self.post(path, body, headers={"Authorization": f"Bearer {_ADMIN_KEY}"})

    def generate(self, **body):
        return self.post("/generate", _with_defaults(body))

    def generate_in_one_batch(self, *bodies):
        calls = [self._client.post("/generate", json=_with_defaults(body)) for body in bodies]
        return self._loop.run_until_complete(self._serve(calls, len(calls)))

    async def _serve(self, calls, batch_size):
        calls = list(map(asyncio.create_task, calls))
        replies = asyncio.gather(*calls)
        while len(self.scheduler.waiting_queue) < batch_size and not any(c.done() for c in calls):
            await asyncio.sleep(0.001)
            self.scheduler.ingest_requests()
        while not replies.done():
            await asyncio.sleep(0.001)
            self._step()
        return replies.result()

    def _step(self):
        """One turn of the scheduler's own loop, which counts each turn as it begins."""
        turns = iter([True])

        def begin_turn():
            if not next(turns, False):
                raise _StepEndedError

        self.scheduler.increment_scheduler_iterations = begin_turn
        try:
            with contextlib.suppress(_StepEndedError):
                self.scheduler.event_loop_normal()
        except Exception as error:
            raise SchedulerStoppedError(repr(error)) from error


def _with_defaults(body):
    prompt = {} if body.keys() & {"text", "input_embeds"} else {"input_ids": [5, 6, 7]}
    settings = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
    return prompt | body | {"sampling_params": settings | body.get("sampling_params", {})}


class NeedsGpuError(Exception):
    """A Triton kernel was launched."""


def forbid_triton():
    """Takes away the interpreter, which the tests have and a server on a CPU has not."""
    from triton.runtime.interpreter import InterpretedFunction

    def refuse(*_, **__):
        raise NeedsGpuError

    InterpretedFunction.run = refuse
