"""The operator's requests that stop the server, or every request after them."""

import base64
import pickle

import pytest
import torch

from support.host.stock import mended_at
from support.host.stock_engine import Engine, SchedulerStoppedError

_DISPATCHER = "managers.scheduler.Scheduler.init_request_dispatcher"
_ROUTES = "entrypoints.http_server.app.routes"


def update_from_bytes(folder, serialized):
    engine = Engine(folder)
    assert engine.administer("/begin_weight_update", {}).is_success
    body = {"serialized_named_tensors": [base64.b64encode(serialized).decode()]}
    return engine.administer("/update_weights_from_tensor", body)


@mended_at(_DISPATCHER)
def test_update_that_cannot_be_unpickled_stops_the_scheduler(tmp_path):
    with pytest.raises(SchedulerStoppedError, match="Unpickling"):
        update_from_bytes(tmp_path, b"\0")


@mended_at(_DISPATCHER)
def test_update_of_an_unknown_tensor_stops_the_scheduler(tmp_path):
    with pytest.raises(SchedulerStoppedError, match="unknown"):
        update_from_bytes(tmp_path, pickle.dumps([("unknown", torch.ones(1))]))


@mended_at(_ROUTES)
@pytest.mark.parametrize("action", ["start", "stop", "dump"])
def test_record_of_experts_without_a_recorder_stops_the_scheduler(tmp_path, action):
    with pytest.raises(SchedulerStoppedError, match="expert_distribution_recorder_mode"):
        Engine(tmp_path).administer(f"/{action}_expert_distribution_record")


@mended_at(_ROUTES)
def test_unknown_level_of_request_logging_fails_every_later_request(tmp_path):
    engine = Engine(tmp_path)
    assert engine.generate().is_success
    engine.administer("/configure_logging", {"log_requests": True, "log_requests_level": 9})
    assert not engine.generate().is_success


@mended_at(_ROUTES)
def test_profile_by_stage_without_steps_stops_the_scheduler_later(tmp_path):
    engine = Engine(tmp_path)
    plan = {"activities": ["CPU"], "profile_by_stage": True, "output_dir": str(tmp_path)}
    assert engine.administer("/start_profile", plan).is_success
    with pytest.raises(SchedulerStoppedError, match="NoneType"):
        engine.generate()


@mended_at(_ROUTES)
def test_profile_into_a_file_stops_the_scheduler_later(tmp_path):
    engine = Engine(tmp_path)
    plan = {"activities": ["CPU"], "num_steps": 1, "output_dir": str(tmp_path / "config.json")}
    assert engine.administer("/start_profile", plan).is_success
    with pytest.raises(SchedulerStoppedError, match="FileExistsError"):
        engine.generate()


@mended_at(_ROUTES)
def test_huge_pause_stops_the_scheduler(tmp_path):
    engine = Engine(tmp_path)
    assert engine.administer("/slow_down", {"forward_sleep_time": 1e300}).is_success
    with pytest.raises(SchedulerStoppedError, match="OverflowError"):
        engine.generate()


@mended_at("managers.tokenizer_manager.TokenizerManager.release_memory_occupation")
def test_releasing_memory_on_a_cpu_stops_the_scheduler(tmp_path):
    with pytest.raises(SchedulerStoppedError, match=r"CUDA|NVIDIA"):
        Engine(tmp_path).administer("/release_memory_occupation", {})
