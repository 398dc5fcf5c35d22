"""Takes the user's lines, and shows the replies."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from rich.console import Console
from rich.text import Text

from sglang_cohere.cli.chat.progress import reading_bar
from sglang_cohere.cli.chat.screen import Flow, printable
from sglang_cohere.cli.chat.session import Piece, Session
from sglang_cohere.evals.client import Client, RequestError
from sglang_cohere.weights.text_files import decoded

_HELP = (
    "/file PATH adds a text or an image, /new starts again, and /exit or Ctrl-D ends the chat. "
    "Ctrl-C stops a reply."
)


def piped_question() -> str:
    if question := decoded(sys.stdin.buffer.read(), "The input").replace("\r\n", "\n").strip():
        return question
    raise ValueError("The input is empty. Pipe in a question, or run this in a terminal.")


def converse(session: Session, client: Client) -> None:
    prompt: PromptSession[str] = PromptSession("> ")
    _note(_HELP)
    while True:
        try:
            if not _follow(session, client, prompt.prompt().strip()):
                return
        except EOFError:
            return
        except KeyboardInterrupt:
            _note("Stopped.")
        except RequestError as error:
            if not error.status:  # The server is gone.
                raise
            _note(f"{error} That message and its files are left out. /new starts again.", "red")
        except (OSError, ValueError) as error:
            _note(str(error), "red")


def _follow(session: Session, client: Client, line: str) -> bool:
    """False ends the chat."""
    command, _, rest = line.partition(" ")
    if command == "/file" and rest:
        # A terminal quotes a file that is dropped on it.
        session.attach(Path(rest.strip().strip("'\"")))
        _note("It goes with your next message.")
    elif line == "/new":
        session.clear()
        _note("This is a new conversation.")
    elif line in ("/file", "/help"):
        _note(_HELP)
    elif line and line != "/exit":
        answer(session, client, line)
    return line != "/exit"


def answer(session: Session, client: Client, question: str) -> None:
    sources: list[str] = []
    with contextlib.closing(session.ask(client, question)) as pieces:
        with reading_bar(client, Console(stderr=True)):
            first = list(itertools.islice(pieces, 1))
        marked = _with_marks(itertools.chain(first, pieces), sources)
        (_draw if sys.stdout.isatty() else _write)(marked)
    for number, source in enumerate(sources, 1):
        print(printable(f"[{number}] {source}"))


def _with_marks(pieces: Iterable[Piece], sources: list[str]) -> Iterator[Piece]:
    """Numbers the sources, and collects them."""
    for piece in pieces:
        if piece.kind == "source":
            sources += [] if piece.text in sources else [piece.text]
            yield Piece("text", f" [{sources.index(piece.text) + 1}]")
        elif piece.kind == "cut":
            _note("The context is full, so the reply ends here.", "red")
        else:
            yield piece


def _draw(pieces: Iterable[Piece]) -> None:
    for kind, run in itertools.groupby(pieces, lambda piece: piece.kind):
        with contextlib.closing(Flow(Console(), is_thinking=kind == "thinking")) as flow:
            for piece in run:
                flow.add(piece.text)
        print()


def _write(pieces: Iterable[Piece]) -> None:
    """A program gets the answer as the model wrote it, with no thinking."""
    for piece in pieces:
        print(piece.text if piece.kind == "text" else "", end="", flush=True)
    print()


def _note(text: str, style: str = "dim") -> None:
    Console(stderr=True).print(Text(printable(text), style))
