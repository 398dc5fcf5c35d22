import os
import signal
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")
pytest_plugins = [
    "support.chat",
    "support.agents.apis",
    "support.checkpoints.exported",
    "support.external.expected_skips",
    "support.servers",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=HealthCheck
)
settings.register_profile(
    "fuzzing", settings.get_profile("seeded"), derandomize=False, max_examples=500
)


def pytest_addoption(parser):
    parser.addoption("--sanitize", action="store_true", help="what scripts/sanitize passes")
    parser.addoption("--fuzz-seconds", type=float, default=0, help="for each property in test/fuzz")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings.load_profile("fuzzing" if config.getoption("fuzz_seconds") else "seeded")
    # Servers import their scripted logit processor and the emulated GPU from here.
    folders = [str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    # Servers share the cores with the tests and each other, which a spinning thread would hold.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # All other tests are of the CPU platform, which a visible GPU would switch off.
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and `-m gpu`")


@pytest.fixture(scope="session", autouse=True)
def _packed_weights_stay_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_COHERE_PACKED_CACHE", str(tmp_path_factory.mktemp("packed")))
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "sglang-cohere"


@pytest.fixture(scope="session")
def reference_data():
    from support.external.published import reference_folder

    return reference_folder()


@pytest.fixture(scope="session")
def mmlu_folder():
    from sglang_cohere.evals.mmlu.download import ensure_data
    from sglang_cohere.evals.mmlu.files import DataError

    if folder := os.environ.get("SGLANG_COHERE_TEST_DATA"):
        return ensure_data(Path(folder) / "mmlu")
    try:
        return ensure_data()
    except DataError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def twin():
    from sglang_cohere.evals.twin import DEFAULT_SOURCE, ensure_twin

    try:
        hf_hub_download(DEFAULT_SOURCE, "config.json")
    except OSError as error:
        pytest.skip(f"{DEFAULT_SOURCE} cannot be downloaded: {error}")
    return ensure_twin()
