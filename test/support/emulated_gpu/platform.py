import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.interface import PlatformCapabilities, PlatformEnum, SRTPlatform

from sglang_cohere.host.attaching import attach
from sglang_cohere.host.cpu.manifest import PLATFORM


class EmulatedGpu(CpuDeviceMixin, SRTPlatform):
    """Our use of cores and memory, without our CPU's attention, sampler or speculation."""

    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(graph_capture=True)

    def __init__(self):
        super().__init__()
        attach(hook for hook in PLATFORM if hook.function.startswith("cpu.resources:"))

    def get_graph_runner_cls(self):
        from sglang.srt.model_executor.runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_speculative_graph_runner_cls(self, algorithm, phase):
        from sglang.srt.speculative import eagle_worker_v2 as eagle

        drafts = phase == "draft_decode"
        return eagle.EAGLEDraftCudaGraphRunner if drafts else eagle.EAGLEDraftExtendCudaGraphRunner

    def get_default_attention_backend(self):
        return "triton"

    def supports_speculative_draft_attention_backend(self, algorithm, backend):
        return True

    def get_torch_profiler_activity_str(self):
        return "CPU"

    def get_torch_profiler_activity(self):
        return torch.profiler.ProfilerActivity.CPU

    def supports_speculative_algorithm(self, algorithm):
        return True

    def get_speculative_cache_locs_fn(self):
        def locate(req_pool_indices, req_to_token, start_offset, draft_token_num, **_):
            columns = start_offset[:, None] + torch.arange(draft_token_num)
            return req_to_token[req_pool_indices[:, None], columns].flatten().long()

        return locate
