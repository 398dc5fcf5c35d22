"""Runs each test of this folder in a process of its own, in which our plugin is never loaded.

So a test may change SGLang's globals freely. Its arguments must be values that can be pickled.
"""

import inspect

import pytest

from support.host.stock import stock_processes


@pytest.fixture(scope="package", autouse=True)
def run_in_stock_process():
    with stock_processes() as run:
        yield run


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    values = pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    run = values["run_in_stock_process"]
    if failure := run(pyfuncitem.path, pyfuncitem.originalname, arguments):
        targets = ", ".join(pyfuncitem.function.mended_at)
        pytest.fail(f"{failure}\nSee whether the hook at {targets} can go.", pytrace=False)
    return True
