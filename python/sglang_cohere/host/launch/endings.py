"""How a launch ends before it serves: whole on a signal, and with one message on a mistake."""

import argparse
import os
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

_MODELS = (
    "--model-path takes a folder, a GGUF file, an id such as CohereLabs/c4ai-command-r7b-12-2024, "
    "or OWNER/NAME-GGUF:Q4_K_M."
)
_QUANTIZATION = (
    "--quantization takes int8, int5 or int4 for a Cohere model on a CPU, and fp8 on a GPU. For a "
    "type such as Q4_0, drop the flag, and give that GGUF file as --model-path."
)


def shorten_usage(_: None, parser: argparse.ArgumentParser) -> None:
    """Answers a wrong flag with its own message alone.

    Why: that message follows 500 lines of usage.
    Remove when: SGLang's parser has a short usage.
    """

    def error(message: str) -> NoReturn:
        if message.startswith("argument --quantization: invalid choice"):
            message = f"{message.partition(' (choose from')[0]}. {_QUANTIZATION}"
        parser.exit(2, f"error: {message.rstrip('.')}. --help lists the flags and their values.\n")

    parser.error = error  # type: ignore[method-assign]


def explain_mistakes(flags: Any) -> None:
    """Makes the launcher end with one message, where the cause is known."""
    if not _is_launcher() or flags.log_level.lower() == "debug":
        return
    model, usual = flags.model_path, sys.excepthook

    def explain(kind: Any, error: BaseException, trace: Any) -> None:
        if not (message := _message_for(error, model)):
            return usual(kind, error, trace)
        print(f"error: {message}", file=sys.stderr, flush=True)
        # On the usual way out, XGrammar lists the objects that it has leaked.
        os._exit(1)

    sys.excepthook = explain
    # SGLang would ask Hugging Face for it.
    if model.startswith(("/", "./", "../")) and not Path(model).exists():
        raise ValueError(f"{model} is no file or folder. {_MODELS}")


def check_port(flags: Any) -> None:
    """SGLang finds a port that is taken only once the model is loaded."""
    if not _is_launcher() or flags.node_rank:
        return
    try:
        family, *_, address = socket.getaddrinfo(
            flags.host or None, flags.port, flags=socket.AI_PASSIVE
        )[0]
        socket.create_server(address, family=family).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ValueError(
            f"The server cannot listen on {flags.host}:{flags.port}: {cause}. Stop what listens "
            "there, or choose another --port or --host."
        ) from None


def _is_launcher() -> bool:
    """An engine or an offline benchmark is a part of someone else's program."""
    program = getattr(sys.modules["__main__"], "__spec__", None)
    is_command = Path(sys.argv[0]).name == "sglang" and sys.argv[1:2] == ["serve"]
    return is_command or getattr(program, "name", "") == "sglang.launch_server"


def _message_for(error: BaseException, model: str) -> str | None:
    from huggingface_hub import errors

    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals["__name__"].startswith("sglang_cohere.")
    if is_ours and isinstance(error, OSError | RuntimeError | ValueError):
        return str(error)
    cause: BaseException | None = error
    absent = errors.EntryNotFoundError, errors.HFValidationError, errors.RepositoryNotFoundError
    while cause and not Path(model).exists():
        if isinstance(cause, errors.GatedRepoError):
            return f"{model} is gated. Accept its licence on Hugging Face, and run `hf auth login`."
        if isinstance(cause, absent):
            return f"{model} is no file or folder, and Hugging Face does not give it. {_MODELS}"
        cause = cause.__cause__ or cause.__context__
    return None


def stop_all_on_sigterm() -> None:
    """SGLang handles SIGTERM only once it serves. Before that, the detokenizer is left running."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _stop)


def _stop(number: int, _: Any) -> None:
    from sglang.srt.utils import kill_process_tree

    # Not SystemExit: Python drops an exception that is raised inside a finaliser.
    try:
        kill_process_tree(os.getpid(), include_parent=False)
    finally:
        os._exit(128 + number)
