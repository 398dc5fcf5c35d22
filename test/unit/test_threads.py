import os

import pytest

from sglang_cohere.cpu import threads


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [(1, [[900, 901, 902]]), (2, [[900], [901, 902]]), (4, [[900], [900], [901], [902]])],
)
def test_ranks_share_the_allowed_cpus(monkeypatch, ranks, expected):
    monkeypatch.delenv("SGLANG_CPU_OMP_THREADS_BIND", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {900, 901, 902})
    assert [threads.cpus_of_rank(rank, ranks) for rank in range(ranks)] == expected


def test_sglangs_binding_variable_wins(monkeypatch):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0-2,7|8-9")
    assert [threads.cpus_of_rank(rank, 2) for rank in (0, 1)] == [[0, 1, 2, 7], [8, 9]]
    with pytest.raises(ValueError, match="2 of 3 ranks"):
        threads.cpus_of_rank(0, 3)
