"""The devices of the machine that this runs on."""

from typing import NamedTuple

from sglang_cohere.cpu.container import free_memory
from sglang_cohere.sizing.capacity import GIB


class Machine(NamedTuple):
    gpus: int
    memory: float
    """The GiB of its smallest GPU. With no GPU, those of main memory that are free."""


def this_machine(wants_cpu: bool) -> Machine:
    import torch

    if gpus := 0 if wants_cpu else torch.cuda.device_count():
        sizes = (torch.cuda.get_device_properties(n).total_memory for n in range(gpus))
        return Machine(gpus, min(sizes) / GIB)
    return Machine(0, free_memory() / GIB)
