"""How a launch starts its processes, ends them, and lets them talk."""

import contextlib
import io
import multiprocessing
import os
import signal
import time
from unittest import mock

import psutil
import pytest

from support.host.stock import mended_at
from support.host.stock_engine import Engine, resolved


def prepare_launcher(folder):
    from sglang.srt.entrypoints.engine import _set_envs_and_config

    _set_envs_and_config(resolved(folder))


@mended_at("handle_other_validations")
def test_starting_launcher_does_not_handle_sigterm(tmp_path):
    prepare_launcher(tmp_path)
    assert signal.getsignal(signal.SIGQUIT) != signal.SIG_DFL
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@mended_at("handle_other_validations")
def test_child_outlives_a_launcher_that_ended_while_the_child_was_importing():
    from sglang.srt.managers.detokenizer_manager import kill_itself_when_parent_died

    reading, writing = os.pipe()
    if not os.fork():
        launcher = os.getpid()
        try:
            if not os.fork():
                while os.getppid() == launcher:
                    time.sleep(0.001)
                kill_itself_when_parent_died()
                os.write(writing, b"alive")
        finally:
            os._exit(0)
    os.close(writing)
    assert os.read(reading, 5) == b"alive"


@mended_at("server_args.ServerArgs.check_server_args")
def test_children_are_spawned_on_a_cpu_too(tmp_path):
    multiprocessing.set_start_method("forkserver", force=True)
    prepare_launcher(tmp_path)
    assert multiprocessing.get_start_method() == "spawn"


@mended_at("distributed.bootstrap._init_parallel_groups")
def test_ranks_that_meet_on_loopback_listen_on_every_address(tmp_path):
    from sglang.srt.distributed.bootstrap import init_parallel_runtime
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    server_args = resolved(tmp_path, host="127.0.0.1")
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    port = PortArgs.init_new(server_args).nccl_port
    init_parallel_runtime(server_args=server_args, device="cpu", dist_port=port)
    sockets = psutil.Process().net_connections()
    addresses = {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}
    assert addresses & {("::", port), ("0.0.0.0", port)}


@mended_at("server_args.ServerArgs.add_cli_args")
def test_wrong_flag_is_answered_with_hundreds_of_lines():
    from sglang.srt.server_args import prepare_server_args

    with contextlib.redirect_stderr(io.StringIO()) as log, pytest.raises(SystemExit):
        prepare_server_args(["--model-path", "any", "--quantization", "q4_0"])
    assert log.getvalue().count("\n") > 100


@mended_at("entrypoints.http_server._wait_and_warmup")
def test_last_line_of_a_start_gives_no_url(tmp_path):
    from sglang.srt.entrypoints import http_server

    manager = Engine(tmp_path, skip_server_warmup=True).manager
    http_server._freeze_gc_after_server_warmup = lambda _: None
    with mock.patch.object(http_server, "logger") as log:
        http_server._wait_and_warmup(manager.server_args)
    log.info.assert_called_once_with("The server is fired up and ready to roll!")
