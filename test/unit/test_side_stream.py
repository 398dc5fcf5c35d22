"""The order in which two branches are forked and joined, on streams that only take notes."""

import contextlib
from types import SimpleNamespace

import pytest

from sglang_cohere.host.model import side_stream


@pytest.fixture
def events(monkeypatch):
    events = []
    current = ["main"]

    def stream(name):
        return SimpleNamespace(
            name=name, wait_stream=lambda other: events.append(f"{name} waits for {other.name}")
        )

    @contextlib.contextmanager
    def switch(to):
        current.append(to.name)
        yield
        current.pop()

    device = SimpleNamespace(current_stream=lambda: stream(current[-1]), stream=switch)
    monkeypatch.setattr("torch.get_device_module", lambda _: device)
    monkeypatch.setattr(side_stream, "get_device", lambda: SimpleNamespace(device="cuda"))
    monkeypatch.setattr(side_stream, "get_stream", stream)
    monkeypatch.setattr(side_stream, "is_cuda", lambda: True)
    return SimpleNamespace(
        seen=events, work=lambda name: lambda: events.append(f"{name} on {current[-1]}") or 1
    )


def test_in_a_graph_each_branch_waits_for_its_input_and_is_waited_for(events, monkeypatch):
    monkeypatch.setattr(side_stream, "get_is_capture_mode", lambda: True)
    outer, inner = (side_stream.SideStream(name, wanted=True) for name in ("second", "third"))
    total = outer.add(
        lambda: inner.add(events.work("shared"), events.work("routed")), events.work("attention")
    )
    assert total == 3
    assert events.seen == [
        "second waits for main",
        "third waits for second",
        "shared on third",
        "routed on second",
        "second waits for third",
        "attention on main",
        "main waits for second",
    ]


@pytest.mark.parametrize("off", ["capturing", "wanted", "overlap"])
def test_otherwise_both_run_on_the_main_stream(events, monkeypatch, off):
    monkeypatch.setattr(side_stream, "get_is_capture_mode", lambda: off != "capturing")
    beside = side_stream.SideStream("second", wanted=off != "wanted")
    assert beside.add(events.work("mlp"), events.work("attention"), off != "overlap") == 2
    assert events.seen == ["attention on main", "mlp on main"]
