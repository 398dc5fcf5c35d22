"""Puts our chat behind SGLang's routes, once the HTTP process knows that it serves Cohere."""

import logging
from typing import Any

from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.attaching import attach_now
from sglang_cohere.host.http.app import running_app
from sglang_cohere.host.manifest import Need

logger = logging.getLogger(__name__)


def install_chat(_: None, manager: Any) -> None:
    """Replaces the chat classes, and adds routes that know more fields.

    Why: SGLang leaks markers, loses answers, fixes one template, and has no documents or /v2/chat.
    Remove when: a plugin can register a `ChatEncodingAdapter`, and one can add fields to the
    request and the response.
    """
    if not is_ours(manager.model_config.hf_config) or not (app := running_app()):
        return
    from sglang_cohere.host.chat import routes, setup

    if reason := setup.remember_templates(manager):
        logger.info("sglang-cohere leaves chat to SGLang, because %s.", reason)
        routes.refuse_v2(app, reason)
        return
    attach_now(Need.CHAT)
    routes.add_routes(app)
