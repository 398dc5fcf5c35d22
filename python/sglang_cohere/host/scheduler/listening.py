"""Keeps the ports through which a server's ranks talk to each other off the network."""

import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.launch.devices import on_our_cpu
from sglang_cohere.host.launch.plan import plan_of

_LOOPBACK = "127.0.0.1"


def is_guarded(model_config: Any) -> bool:
    """Other models keep SGLang's open defaults, unless they run on our CPU platform."""
    return bool(plan_of(model_config)) or on_our_cpu()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def meet_on_loopback(stock: Callable[..., None], **options: Any) -> None:
    """Has the ranks of a server on one machine listen on loopback only.

    Why: PyTorch's store listens on every address and takes anyone's writes, whatever --host says.
    Gloo and NCCL choose a network interface.
    Remove when: `TCPStore` binds the address that it is given, and SGLang names the interface.
    """
    import torch
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_parallel, get_serving
    from sglang.srt.utils.network import NetworkAddress

    parallel = get_parallel()
    if (
        not is_guarded(model_config_of(options["server_args"]))
        or parallel.nnodes > 1
        or envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.get()
    ):
        return stock(**options)
    address = NetworkAddress.parse(options["dist_init_method"].removeprefix("tcp://"))
    if parallel.dist_init_addr and not is_loopback(address.host):
        return stock(**options)
    if is_loopback(get_serving().host):
        # On a public server, a trainer on another machine may join a group to send weights.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if parallel.tp_rank == parallel.pp_rank == 0:
        listener = socket.create_server((_LOOPBACK, address.port))
        # The store that SGLang opens on this port shares this one's socket while this one lives.
        _store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            _LOOPBACK,
            address.port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
    return stock(**options | {"dist_init_method": f"tcp://{_LOOPBACK}:{address.port}"})
