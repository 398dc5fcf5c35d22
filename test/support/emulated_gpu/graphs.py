"""CUDA graphs on a CPU, for SGLang's own graph runners.

A graph records operations with their tensors and numbers, and a replay repeats them into the same
tensors. As on a GPU, none of the model's Python runs again.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NO_WORK = ("profiler::", "aten::empty", "aten::new_empty")


class Graph(TorchDispatchMode):
    """In the place of `torch.cuda.CUDAGraph`."""

    capturing = None

    def __init__(self):
        super().__init__()
        self._calls = []

    def capture_begin(self, **_):
        Graph.capturing = self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.capturing = None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default and Graph.capturing:
            raise RuntimeError("A graph cannot read a tensor's value while it is captured.")
        name = operation._schema.name
        if not Graph.capturing or operation.is_view or name.startswith(_NO_WORK):
            return operation(*args, **(kwargs or {}))
        return self.record(operation, args, kwargs or {})

    def record(self, function, args, kwargs):
        Graph.capturing = None
        try:
            result = function(*args, **kwargs)
            self._calls.append((function, _pinned(args), _pinned(kwargs), _pinned(result)))
        finally:
            Graph.capturing = self
        return result

    @torch.inference_mode()
    def replay(self):
        for function, args, kwargs, kept in self._calls:
            results = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(kept), results, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):  # A collective, which has only begun.
                    torch.distributed.Work.unbox(new).wait()

    def reset(self):
        self._calls.clear()


def _pinned(values):
    """A graph keeps addresses and shapes, whatever is later done to the tensor objects."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def kernel(function):
    """Makes a graph record the function as one launch, which it is on a GPU."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if Graph.capturing:
            return Graph.capturing.record(function, args, kwargs)
        return function(*args, **kwargs)

    return launch


@contextlib.contextmanager
def _capture(cuda_graph, **_):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


class _Event(torch.cpu.Event):
    def __init__(self, **_):
        pass


class _NotCpu(str):
    """SGLang captures no graph for a runner whose device equals "cpu"."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return False


def _as_on_a_gpu(capture):
    def capture_anyway(*, model_runner, **options):
        model_runner.device = _NotCpu("cpu")
        try:
            return capture(model_runner=model_runner, **options)
        finally:
            model_runner.device = "cpu"

    return capture_anyway


def _announcing(replay):
    """Tells `assert_real_loop` which runners have replayed a graph."""
    announce = functools.cache(lambda name: print(f"replayed by {name}", flush=True))

    def announce_and_replay(backend, *args, **kwargs):
        runner = backend._cuda_graph_runner
        announce("draft " * runner.model_runner.is_draft_worker + type(runner).__name__)
        return replay(backend, *args, **kwargs)

    return announce_and_replay


def install():
    from sglang.srt.model_executor import model_runner, runner_backend
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.utils import get_device_module
    from triton.runtime.interpreter import GridExecutor

    GridExecutor.__call__ = kernel(GridExecutor.__call__)
    torch.compiler.set_stance("force_eager")
    torch.get_device_module = lambda *_: torch.cpu
    get_device_module.cache_clear()
    torch.cuda.CUDAGraph = Graph
    for module in (torch.cpu, torch.cuda):
        module.is_current_stream_capturing = lambda: bool(Graph.capturing)
        module.Event = _Event
    torch.cpu.graph = _capture
    torch.cpu.graph_pool_handle = lambda: (0, 0)
    torch.cpu.Stream.stream_id = 0
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    for backend in (runner_backend.BreakableCudaGraphBackend, runner_backend.FullCudaGraphBackend):
        backend.replay = _announcing(backend.replay)
    for name in ("capture_prefill_graph", "capture_decode_graph"):
        capture = _as_on_a_gpu(getattr(cuda_graph_setup, name))
        for module in (cuda_graph_setup, model_runner):
            setattr(module, name, capture)
