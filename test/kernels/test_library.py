import pytest

from sglang_cohere.cpu import library as libraries
from sglang_cohere.cpu.abi import Kernel, Library
from sglang_cohere.cpu.self_check import check_against
from sglang_cohere.settings import ISA

choose = libraries.active_library.__wrapped__


def test_library_passes_the_start_up_check(library):
    assert check_against(library, libraries.load_library("portable")) is None


def test_best_runnable_set_is_the_default_and_the_setting_lowers_it(monkeypatch):
    monkeypatch.delenv(ISA.name, raising=False)
    assert choose().instruction_set == libraries.runnable_instruction_sets()[0]
    monkeypatch.setenv(ISA.name, "portable")
    assert choose().instruction_set == "portable"


def test_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(ISA.name, "avx1024")
    with pytest.raises(ValueError, match=r"this CPU runs only: .*portable"):
        choose()


@pytest.mark.parametrize(
    "kernel", ["sc_pack", "sc_unpack", Kernel.MULTIPLY, Kernel.PREPARE_HEADS, Kernel.ATTEND]
)
def test_kernel_that_disagrees_stops_the_start(monkeypatch, kernel):
    class Broken(Library):
        def call(self, name, *arguments):
            if kernel != (arguments[0][0] if name == "sc_run" else name):
                super().call(name, *arguments)

    portable = libraries.load_library("portable")
    loaded = {"avx2": Broken("avx2", portable.handle._name), "portable": portable}
    monkeypatch.delenv(ISA.name, raising=False)
    monkeypatch.setattr(libraries, "runnable_instruction_sets", lambda: list(loaded))
    monkeypatch.setattr(libraries, "load_library", loaded.get)
    with pytest.raises(RuntimeError, match="avx2 kernels disagree with the portable ones"):
        choose()
