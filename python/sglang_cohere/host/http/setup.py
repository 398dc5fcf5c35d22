"""Closes what SGLang leaves open to a server's clients: its files, and pages of other sites."""

from typing import Any

from sglang_cohere.host.http.app import has_clients, running_app
from sglang_cohere.host.scheduler.listening import is_guarded, is_loopback


def restrict_clients(manager: Any) -> None:
    """Refuses local files unless a flag allows them, and other sites' pages unless a key is set.

    Why: any client can have the model read a private image, and any page can use the server.
    Remove when: SGLang has these defaults.
    """
    if not is_guarded(manager.model_config.hf_config) or not has_clients(manager):
        return
    from sglang.srt.multimodal.media_io import configure_worker_media_policy
    from sglang.srt.runtime_context import get_context, get_mm, get_serving

    from sglang_cohere.host.http.origins import OriginGuard

    # This flag is on by default, so only the command line tells whether the operator chose it.
    is_chosen = "--allow-local-media-files" in (manager.server_args.launch_command or "").split()
    if not is_chosen and get_mm().allowed_local_media_paths is None:
        get_context().override("sglang-cohere", allow_local_media_files=False)
        configure_worker_media_policy(get_mm())
    if not get_serving().api_key:
        app = running_app()
        # It goes outside SGLang's CORS middleware, which allows every origin. With several
        # workers the app has started by now, and `add_middleware` would refuse.
        stack = app.middleware_stack or app.build_middleware_stack()
        app.middleware_stack = OriginGuard(stack, is_loopback(get_serving().host))
