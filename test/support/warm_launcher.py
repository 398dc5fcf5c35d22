"""Runs the stock launcher in a process that has imported SGLang already.

Imports are nine tenths of a small model's start, and each of a server's processes pays for them.
Here a nursery imports once, loads no plugin, and forks each launcher and its children from that
state. From `sglang.launch_server`'s `__main__` on, a start is the usual one.

A launch in any other environment than the suite's or the emulated GPU's starts cold.
"""

import contextlib
import fcntl
import importlib
import itertools
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

COLD = {"SGLANG_COHERE_TEST_COLD": "1"}
_LAUNCHER = [sys.executable, "-m", "sglang.launch_server"]
_IMPORTED = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.detokenizer_manager",
)
# An import may read variables that begin so, and then a nursery serves only its own values.
_READ_ON_IMPORT = ("CUDA_VISIBLE", "HF_", "OMP_", "PYTHON", "SGLANG_", "TRITON_INTERPRET")
_READ_LATER = (
    "SGLANG_COHERE_PACKED_CACHE",
    "SGLANG_COHERE_PROMPT_CACHE",
    "SGLANG_COHERE_PROMPT_CACHE_GB",
    "SGLANG_COHERE_SHARED_KV",
    "SGLANG_LOGPROB_CHUNK_SIZE",
    "SGLANG_SWA_EVICTION_INTERVAL",
)
_MESSAGE_BYTES = 2**17


class WarmLauncher:
    """Its `process_group` takes the place of the one that `serve` uses."""

    def __init__(self, start_cold, environments):
        self._start_cold = start_cold
        self._environments = [dict(env) for env in environments if COLD.keys().isdisjoint(env)]
        self._nurseries = {}

    def process_group(self, command, *, env, stdout, **options):
        known = list(map(_read_on_import, self._environments))
        if command[:3] != _LAUNCHER or _read_on_import(env) not in known:
            return self._start_cold(command, env=env, stdout=stdout, **options)
        return _launched(self._nursery(known.index(_read_on_import(env))), command, env, stdout)

    def close(self):
        for channel, process in self._nurseries.values():
            channel.close()
            process.wait()

    def _nursery(self, index):
        if index not in self._nurseries:
            ours, theirs = _channel()
            with theirs:
                command = [sys.executable, "-P", __file__]
                process = subprocess.Popen(command, stdin=theirs, env=self._environments[index])
            self._nurseries[index] = ours, process
        return self._nurseries[index][0]


def _read_on_import(env):
    names = {name for name in env if name.startswith(_READ_ON_IMPORT)} - set(_READ_LATER)
    return {name: env[name] for name in names}


@contextlib.contextmanager
def _launched(nursery, command, env, log):
    _send(nursery, {"flags": command[3:], "env": env, "folder": str(Path.cwd())}, [log.fileno()])
    pid = int(nursery.recv(32))

    def poll():
        try:
            return os.kill(pid, 0)
        except ProcessLookupError:
            return 1

    try:
        yield SimpleNamespace(pid=pid, poll=poll)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def _serve_launches():
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for module in _IMPORTED:
        importlib.import_module(module)
    # It must find the process's title before a child replaces its environment.
    importlib.import_module("setproctitle").getproctitle()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while request := _receive(channel):
        _fork(_launch, channel, *request)
        os.close(request[1][0])


def _launch(channel, request, descriptors):
    os.setsid()
    channel.send(str(os.getpid()).encode())
    channel.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(descriptors[0], stream)
    os.chdir(request["folder"])
    for name in _READ_LATER:
        os.environ.pop(name, None)
    os.environ.update(request["env"])
    _spawn_from_spares(_children_of(request["flags"]))
    sys.argv[1:] = request["flags"]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


def _children_of(flags):
    """The detokenizer, and the schedulers or their controller."""
    sizes = dict(itertools.pairwise(flags))
    if "--dp-size" in sizes:
        return 2
    return 1 + int(sizes.get("--tp-size", 1)) * int(sizes.get("--pp-size", 1))


def _spawn_from_spares(count):
    """The spares are forked before the launcher runs, so they inherit none of its state."""
    spares = []
    spawn = multiprocessing.util.spawnv_passfds
    for _ in range(count):
        ours, theirs = _channel()
        spares.append((_fork(_await_orders, theirs, [ours, *(c for _, c in spares)]), ours))
        theirs.close()

    def hand_to_spare(program, arguments, descriptors):
        if not spares or arguments[-1] != "--multiprocessing-fork":
            return spawn(program, arguments, descriptors)
        pid, channel = spares.pop()
        orders = {"code": arguments[-2], "env": dict(os.environ), "numbers": list(descriptors)}
        with channel:
            _send(channel, orders, descriptors)
        return pid

    multiprocessing.util.spawnv_passfds = hand_to_spare


def _await_orders(channel, launchers_ends):
    for end in launchers_ends:
        end.close()
    if not (received := _receive(channel)):
        return
    orders, descriptors = received
    channel.close()
    # The child's pickles name these by the numbers that they have in the launcher.
    above = max(orders["numbers"]) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, orders["numbers"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(orders["env"])
    sys.argv = ["-c", "--multiprocessing-fork"]
    exec(orders["code"], {})


def _fork(function, *arguments):
    if pid := os.fork():
        return pid
    status = 1
    try:
        function(*arguments)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stderr.flush()
        os._exit(status if isinstance(status, int) else 1)


def _channel():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _send(channel, message, descriptors):
    socket.send_fds(channel, [json.dumps(message).encode()], descriptors)


def _receive(channel):
    """None once the other end has closed."""
    message, descriptors, *_ = socket.recv_fds(channel, _MESSAGE_BYTES, 64)
    return message and (json.loads(message), descriptors)


if __name__ == "__main__":
    _serve_launches()
