"""Puts our chat behind SGLang's routes, once the HTTP process knows that it serves Cohere."""

import logging
from typing import Any

from sglang_cohere.host.http.app import running_app
from sglang_cohere.host.launch.plan import plan_of
from sglang_cohere.host.launch.quiet import hide_template_choice

logger = logging.getLogger(__name__)


def install_chat(_: None, manager: Any) -> None:
    """Keeps the checkpoint's templates, and puts our routes in the place of SGLang's.

    Why: SGLang leaks markers, loses answers, fixes one template, and has no documents or /v2/chat.
    Remove when: a plugin can register routes.
    """
    if not (plan := plan_of(manager.model_config)):
        return
    from sglang_cohere.host.chat import setup

    # An offline engine has no routes, but `OfflineChat` needs the templates too.
    reason = manager.lacks_chat_because = setup.remember_templates(manager, plan.spec)
    if not (app := running_app()):
        return
    from sglang_cohere.host.chat import routes, stock_routes

    if reason:
        logger.info("sglang-cohere leaves chat to SGLang, because %s.", reason)
        routes.refuse_coheres_routes(app, reason)
        return
    hide_template_choice()
    stock_routes.escape_control_tokens(manager.tokenizer, manager.turn_maker.tokenizer)
    routes.add_routes(app, manager.model_config.is_generation)
