"""Who can reach what, on a server that was started with no flag about it."""

import asyncio
import ipaddress
import subprocess
import sys

import psutil
import pytest
import requests

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.pictures import picture
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from sglang_cohere.host.http.origins import OriginGuard
from sglang_cohere.settings import ORIGINS
from support.chat import KEY
from support.images import ask_about, assert_sees
from support.models import AYA_VISION, write_model
from support.servers import serving

FOREIGN = "https://other.example"
ALLOWS = "Access-Control-Allow-Origin"
GENERATE = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 1}}


@pytest.fixture
def private(tmp_path):
    picture(40, 30).save(file := tmp_path / "private.png")
    return file


def asking_about(served, source):
    """Each route that takes an image, with a body for it."""
    part = {"type": "image_url", "image_url": {"url": source}}
    chat = {"model": "m", "messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    block = {"type": "image", "source": {"type": "url", "url": source}}
    item = {"role": "user", "content": [{"type": "input_image", "image_url": source}]}
    text = served.processor.image_token
    return {
        "/generate": {"text": text, "image_data": [{"url": source}]},
        "/vertex_generate": {"instances": [{"text": text, "image_data": source}]},
        "/v1/chat/completions": chat,
        "/invocations": chat,
        "/v2/chat": chat,
        "/v1/messages": chat | {"messages": [{"role": "user", "content": [block]}]},
        "/v1/responses": {"model": "m", "input": [item], "max_output_tokens": 1},
        "/api/generate": {"model": "m", "prompt": "a", "images": [source]},
        "/api/chat": {"model": "m", "messages": [{"role": "user", "images": [source]}]},
    }


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_local_file_is_refused_in_words_that_do_not_tell_whether_it_exists(seeing, private, prefix):
    for file in (private, private.with_name("missing.png"), private.parent):
        for route, body in asking_about(seeing, f"{prefix}{file}").items():
            reply = requests.post(seeing.server.url + route, json=body, timeout=60)
            assert reply.status_code == 400, (route, reply.text)
            assert "reads no local files" in reply.text, (route, reply.text)


def test_image_is_not_fetched_from_a_private_address(seeing):
    with pytest.raises(RequestError, match=r"400.*non-public"):
        ask_about(seeing, "{}", [f"{seeing.server.url}/ping"])


@pytest.mark.slow
def test_operator_allows_a_folder_and_nothing_outside_it_shows(tmp_path, private):
    (folder := tmp_path / "shown here").mkdir()
    (image := picture(50, 20)).save(folder / "a.png")
    path = write_model(tmp_path / "model", AYA_VISION)
    with serving(path, "float32", "--allowed-local-media-paths", folder) as served:
        for source in (str(folder / "a.png"), (folder / "a.png").as_uri()):
            assert_sees(served, "{}?", [image], [source])
        for file in (private, private.with_name("missing.png")):
            with pytest.raises(RequestError, match=r"400.*not within allowed paths"):
                ask_about(served, "{}", [str(file)])


@pytest.mark.slow
def test_operator_allows_all_files_and_another_site_on_several_workers(tmp_path, private):
    flags = ["--allow-local-media-files", "--tokenizer-worker-num", 2]
    path = write_model(tmp_path / "model", AYA_VISION)
    with serving(path, "float32", *flags, env={ORIGINS.name: FOREIGN}) as served:
        assert_sees(served, "{}?", [picture(40, 30)], [str(private)])
        assert generate_from(served.server, FOREIGN).status_code == 200
        assert generate_from(served.server, "https://third.example").status_code == 403


@pytest.mark.slow
def test_offline_engine_reads_local_files(tmp_path, private):
    path = write_model(tmp_path / "model", AYA_VISION)
    (program := tmp_path / "offline.py").write_text(
        "import sglang, sglang.srt.entrypoints.http_server\n"
        "if __name__ == '__main__':\n"
        f"    with sglang.Engine(model_path={str(path)!r}) as engine:\n"
        f"        engine.generate('<image>', {{'max_new_tokens': 1}}, image_data='{private}')\n"
    )
    run = subprocess.run([sys.executable, program], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


def generate_from(server, origin, **headers):
    headers["Origin"] = origin
    return requests.post(f"{server.url}/generate", json=GENERATE, headers=headers, timeout=60)


@pytest.mark.parametrize(
    ("method", "route", "headers"),
    [
        ("POST", "/generate", {"Origin": FOREIGN}),
        ("POST", "/generate", {"Origin": "null"}),
        ("POST", "/generate", {"Origin": "http://localhost.other.example"}),
        ("POST", "/api/generate", {"Origin": FOREIGN, "Content-Type": "text/plain"}),
        ("OPTIONS", "/generate", {"Origin": FOREIGN, "Access-Control-Request-Method": "POST"}),
        ("GET", "/flush_cache", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}),
        ("GET", "/server_info", {"Host": "other.example:30000"}),
    ],
    ids=str,
)
def test_page_of_another_site_gets_nothing_done(tight, method, route, headers):
    url = tight.server.url + route
    reply = requests.request(method, url, json=GENERATE, headers=headers, timeout=60)
    assert (reply.status_code, ORIGINS.name in reply.text) == (403, True)
    assert ALLOWS not in reply.headers


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:5173", "https://127.0.0.1", "http://[::1]:80", "vscode-webview://a1"],
)
def test_local_page_reads_the_reply(tight, origin):
    reply = generate_from(tight.server, origin, Host="localhost:8080")
    assert reply.status_code == 200
    assert reply.headers[ALLOWS] in (origin, "*")


def test_any_page_that_has_the_key_is_served(chatting):
    reply = generate_from(chatting.server, FOREIGN, Authorization=f"Bearer {KEY}", Host="a.example")
    assert reply.status_code == 200


def passes(kind="http", is_on_loopback=True, **headers):
    sent = []

    async def send(message):
        sent.append(message)

    async def app(*_):
        sent.append("served")

    scope = {"type": kind, "headers": [(k.encode(), v.encode()) for k, v in headers.items()]}
    asyncio.run(OriginGuard(app, is_on_loopback)(scope, None, send))
    return sent == ["served"]


def test_websocket_of_another_site_is_closed():
    assert passes("websocket", origin="http://localhost:3000")
    assert not passes("websocket", origin=FOREIGN)


def test_public_server_takes_any_host_but_no_page_that_has_rebound_its_name():
    assert passes(is_on_loopback=False, host="models.example")
    assert passes(is_on_loopback=False, host="192.0.2.7:80", origin="http://192.0.2.7:80")
    assert not passes(is_on_loopback=False, host="other.example", origin="http://other.example")


def test_variable_lists_further_origins_and_their_hosts(monkeypatch):
    monkeypatch.setenv(
        ORIGINS.name, "https://App.example/, https://*.team.example,chrome-extension://*"
    )
    assert passes(origin="https://app.example", host="app.example")
    assert passes(origin="https://a.team.example")
    assert passes(origin="chrome-extension://abc")
    assert not passes(origin="https://app.example.other.example")
    assert not passes(host="other.example")


def test_entry_that_is_no_origin_is_an_error(monkeypatch):
    monkeypatch.setenv(ORIGINS.name, "app.example")
    with pytest.raises(ValueError, match=r"app\.example.*not an origin"):
        passes()


def assert_only_loopback(server):
    launcher = psutil.Process(server.pid)
    sockets = [one for p in (launcher, *launcher.children(True)) for one in p.net_connections()]
    addresses = {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}
    assert len(addresses) > 1
    assert [one for one in addresses if not ipaddress.ip_address(one.ip).is_loopback] == []


@pytest.mark.parametrize("name", ["tight", "staged"])
def test_server_on_loopback_listens_nowhere_else(request, name):
    assert_only_loopback(request.getfixturevalue(name).server)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--tp-size", "--dp-size"])
def test_ranks_and_replicas_listen_only_on_loopback(tmp_path, flag):
    with serve(write_model(tmp_path, SMALL), flag, 2) as server:
        assert_only_loopback(server)


@pytest.mark.slow
def test_another_family_on_a_cpu_is_guarded_too():
    from sglang_cohere.evals.twin import DEFAULT_SOURCE

    with serve(DEFAULT_SOURCE, "--skip-server-warmup") as server:
        assert_only_loopback(server)
        assert generate_from(server, FOREIGN).status_code == 403
