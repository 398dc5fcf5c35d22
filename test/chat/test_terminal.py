"""`sglang-cohere chat`, in a terminal whose screen is read as a person would read it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import psutil
import pyte
import pytest

from sglang_cohere.cli.chat import starting
from sglang_cohere.cli.chat.session import Session
from sglang_cohere.evals.client import Client
from sglang_cohere.evals.pictures import picture, saved
from sglang_cohere.evals.random_model import COMMAND_R7B, SMALL
from sglang_cohere.sizing.machine import Machine
from support.chat import KEY, scripting_proxy
from support.models import write_config, write_model

CHAT = [str(Path(sys.executable).with_name("sglang-cohere")), "chat"]
CITED = "<|START_RESPONSE|>It is <co>cold</co: 0:[0]>.<|END_RESPONSE|>"
ROWS, COLUMNS = 20, 160


class Terminal:
    def __init__(self, *arguments, **env):
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000, ratio=1)
        self._stream = pyte.ByteStream(self.screen)
        self.bytes = b""
        env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", **env}
        for name in ("NO_COLOR", "COLUMNS", "LINES"):
            env.pop(name, None)
        words = [CHAT[1], *map(str, arguments)]
        self.child = pexpect.spawn(CHAT[0], words, env=env, dimensions=(ROWS, COLUMNS))

    @property
    def text(self):
        gone = ("".join(row[x].data for x in range(COLUMNS)) for row in self.screen.history.top)
        return "\n".join(line.rstrip() for line in (*gone, *self.screen.display)).rstrip()

    def wait_for(self, wanted, at_end=False):
        end = time.monotonic() + 180
        while not (self.text.endswith(wanted) if at_end else wanted in self.text):
            assert time.monotonic() < end, self.text
            try:
                data = self.child.read_nonblocking(4096, timeout=0.2)
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                pytest.fail(self.text)
            self.bytes += data
            self._stream.feed(data)

    def type(self, line, then=None):
        self.wait_for("\n>", at_end=True)
        self.child.sendline(line)
        self.wait_for(then or f"> {line}")

    def close(self):
        self.child.kill(signal.SIGHUP)
        self.child.close(force=True)


@contextlib.contextmanager
def scripted(chatting, script):
    """Yields the flags that join it, and the bodies that it is sent."""
    bodies = []
    with scripting_proxy(chatting, lambda body: bodies.append(body) or script) as url:
        yield ["--url", url], bodies


def test_markdown_thinking_and_sources_are_shown_and_the_model_cannot_drive_the_terminal(
    chatting, tmp_path
):
    (notes := tmp_path / "my notes.txt").write_text("Oslo is cold.")
    lines = "".join(f"line {number}\n" for number in range(40))
    script = "<|START_THINKING|>Let me see.<|END_THINKING|><|START_RESPONSE|>A **List<int>** "
    script += f"\x1b]0;title\x07\n\n```\n{lines}```\n\nIt is <co>cold</co: 0:[0]>.<|END_RESPONSE|>"
    with (
        scripted(chatting, script) as (flags, bodies),
        contextlib.closing(Terminal(*flags)) as chat,
    ):
        chat.type(f"/file '{notes}'", then="next message")
        chat.type("/file absent.txt", then="No such file")
        chat.type("Is it cold?", then=f"[1] {notes}")
        text = chat.text
        chat.type("And Lima?")
        chat.type("/new", then="new conversation")
        chat.type("Hello")
        chat.wait_for("\n>", at_end=True)
        chat.child.sendeof()
        chat.child.expect(pexpect.EOF)
        assert chat.child.wait() == 0
    assert [text.count(f"line {number}\n") for number in range(40)] == [1] * 40
    assert ("A List<int>" in text, "It is cold [1]." in text, chat.screen.title) == (True, True, "")
    assert (b"\x1b[2mLet me see." in chat.bytes, b"\x1b[1mList<int>" in chat.bytes) == (True, True)
    sizes = [(len(body["messages"]), len(body["documents"])) for body in bodies]
    assert sizes == [(1, 1), (3, 1), (1, 0)]


def test_pipe_gets_one_plain_answer(chatting, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Oslo is cold.")
    with scripted(chatting, "<|START_THINKING|>Hm.<|END_THINKING|>" + CITED) as (flags, bodies):
        output = subprocess.check_output(
            [*CHAT, *flags, "--file", notes], input=b"Is it\r\ncold?\n"
        )
    assert output.decode() == f"It is cold [1].\n[1] {notes}\n"
    assert bodies[0]["messages"] == [{"role": "user", "content": "Is it\ncold?"}]


def test_image_reaches_a_vision_model(seeing, tmp_path):
    def reply_about(seed):
        (image := tmp_path / "a.png").write_bytes(saved(picture(30, 30, seed), "PNG"))
        session = Session(None, documents_first=False)
        session.attach(image)
        return list(session.ask(Greedy(seeing.server.url), "a"))

    class Greedy(Client):
        def lines(self, route, body):
            return super().lines(route, body | {"temperature": 0, "max_tokens": 8})

    assert reply_about(0) == reply_about(0) != reply_about(1)


@pytest.mark.parametrize(
    ("arguments", "given", "cause"),
    [
        ([], "Hi", "Name either a model"),
        (["--url", "URL"], "", "The input is empty"),
        (["--url", "URL"], "Hi", "401"),
        (["--url", "URL", "--api-key", KEY], "7" * 9000, "too many tokens"),
        (["--url", "URL", "--file", sys.executable], "Hi", "is not Unicode"),
    ],
    ids=range(5),
)
def test_mistake_gets_one_line(chatting, arguments, given, cause):
    command = [*CHAT, *(word.replace("URL", chatting.server.url) for word in arguments)]
    run = subprocess.run(command, input=given, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n"), cause in run.stderr) == (2, 1, True), run.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it_is_the_same_document(chatting, tmp_path, encoding):
    (notes := tmp_path / "notes.txt").write_bytes("Zürich\r\nis cold.".encode(encoding))
    session = Session(None, documents_first=False)
    session.attach(notes)
    with scripted(chatting, CITED) as (flags, bodies):
        list(session.ask(Client(flags[1]), "Is it?"))
    assert bodies[0]["documents"][0]["data"]["text"] == "Zürich\nis cold."


@pytest.mark.parametrize(("memory", "is_rounded"), [(16, True), (32, False)])
def test_weights_are_rounded_only_where_16_bits_do_not_fit(tmp_path, memory, is_rounded):
    model = str(write_config(tmp_path, COMMAND_R7B))
    assert bool(starting._size_that_does_not_fit(model, Machine(0, memory))) == is_rounded


def test_own_server_shows_progress_stops_a_reply_and_ends_with_the_chat(tmp_path):
    """A random model seldom ends its reply, and takes some seconds for this file."""
    config = {**SMALL, "hidden_size": 1024, "intermediate_size": 8192, "vocab_size": 4000}
    model = write_model(tmp_path / "model", config | {"max_position_embeddings": 32768})
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    (notes := tmp_path / "notes.txt").write_text("Oslo is cold. " * 600)
    with contextlib.closing(Terminal(model, "--file", notes, XDG_CACHE_HOME=str(tmp_path))) as chat:
        chat.type("Is it cold?", then="Reading")
        processes = psutil.Process(chat.child.pid).children(recursive=True)
        chat.wait_for("><")
        chat.child.sendintr()
        chat.wait_for("Stopped.\n>", at_end=True)
        chat.child.kill(signal.SIGHUP)
        assert psutil.wait_procs(processes, timeout=30)[1] == []
    assert ("Keeping what the model reads in" in chat.text, "Reading" in chat.text) == (True, False)
    lines = list(filter(None, chat.text.splitlines()))
    assert len(set(lines)) == len(lines)
    assert len(set(re.findall(rb"(\d+)/\d{4}", chat.bytes))) > 1
    assert len(list(tmp_path.rglob("*.global"))) > 80
