"""Closes what SGLang leaves open to a server's clients, as the server starts."""

import functools
from collections.abc import Callable
from typing import Any

from sglang_cohere.chat.limits import check_text_length
from sglang_cohere.host import manifest
from sglang_cohere.host.attaching import attach_now
from sglang_cohere.host.http.app import has_clients, running_app
from sglang_cohere.host.http.limits import MIN_TOKENISED
from sglang_cohere.host.launch.plan import plan_of
from sglang_cohere.host.scheduler.listening import is_guarded, is_loopback


def guard_server(stock: Callable[[Any], None], manager: Any) -> None:
    """Refuses local files unless a flag allows them, and puts the other guards in place.

    Why: any client can have the model read a private image.
    Remove when: --allow-local-media-files is off by default, and the guards below have gone.
    """
    config = manager.model_config
    app = running_app()
    if is_guarded(config) and has_clients(manager):
        _refuse_local_files(manager)
        refuse_other_sites(app)
    stock(manager)
    if app and plan_of(config):
        from sglang_cohere.host.http.admin import guard_admin_routes

        attach_now(*manifest.HTTP)
        accept_key_header(app)
        limit_bodies(app, config)
        guard_admin_routes(app)
        if manager.tokenizer and not manager.allow_auto_truncate:
            limit_encoding(manager.tokenizer, max(config.context_len, MIN_TOKENISED))


def refuse_other_sites(app: Any) -> None:
    """Keeps the pages of other sites away from a server that has no API key.

    Why: SGLang's CORS middleware lets any page use the server.
    Remove when: SGLang allows only local origins by default.
    """
    from sglang.srt.runtime_context import get_serving

    from sglang_cohere.host.http.origins import OriginGuard

    if not get_serving().api_key:
        # With several workers the app has started by now, and `add_middleware` would refuse.
        stack = app.middleware_stack or app.build_middleware_stack()
        app.middleware_stack = OriginGuard(stack, is_loopback(get_serving().host))


def accept_key_header(app: Any) -> None:
    """Takes the API key from `x-api-key`, where Anthropic's clients put it.

    Why: SGLang reads only `Authorization`, and answers those clients with a 401.
    Remove when: `decide_request_auth` reads both.
    """
    stack = app.middleware_stack or app.build_middleware_stack()

    async def with_bearer(scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        if (key := headers.get(b"x-api-key")) and b"authorization" not in headers:
            scope["headers"] = [*scope["headers"], (b"authorization", b"Bearer " + key)]
        await stack(scope, receive, send)

    app.middleware_stack = with_bearer


def limit_bodies(app: Any, config: Any) -> None:
    """Refuses a body that is far too large. This runs after SGLang has checked the API key.

    Why: SGLang parses a body of any size.
    Remove when: SGLang has a flag for that limit.
    """
    from sglang_cohere.host.http.bodies import BodyGuard

    stack = app.router.middleware_stack
    app.router.middleware_stack = BodyGuard(stack, config.context_len, config.is_multimodal)


def limit_encoding(tokenizer: Any, context_length: int) -> None:
    """Refuses a text that is far too long, on whichever route it arrives.

    Why: SGLang tokenises a text of any size, in up to 200 times that memory.
    Remove when: SGLang has a flag for that limit.
    """
    encode = tokenizer.encode

    @functools.wraps(encode)
    def encode_within_limit(text: Any, *args: Any, **options: Any) -> Any:
        if isinstance(text, str):
            check_text_length([text], context_length, lambda piece: len(encode(piece)))
        return encode(text, *args, **options)

    tokenizer.encode = encode_within_limit


def _refuse_local_files(manager: Any) -> None:
    from sglang.srt.multimodal.media_io import configure_worker_media_policy
    from sglang.srt.runtime_context import get_context, get_mm

    # This flag is on by default, so only the command line tells whether the operator chose it.
    is_chosen = "--allow-local-media-files" in (manager.server_args.launch_command or "").split()
    if not is_chosen and get_mm().allowed_local_media_paths is None:
        get_context().override("sglang-cohere", allow_local_media_files=False)
        configure_worker_media_policy(get_mm())
