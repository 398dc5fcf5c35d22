"""The port on which `check-gpu`, the demo and the benchmarks start a server."""

from urllib.parse import urlsplit

from sglang_cohere.evals.server import serve_command

# The default of net.ipv4.ip_local_port_range.
EPHEMERAL_PORTS = range(32768, 61000)


def test_port_is_not_one_that_linux_gives_to_a_server_starting_beside_it():
    with serve_command(["true"], "ready", wait=False) as server:
        assert urlsplit(server.url).port not in EPHEMERAL_PORTS
