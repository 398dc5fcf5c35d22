"""A user's program: chats on `sgl.Engine`, and prints what it got."""

import json
import sys

import sglang as sgl

from sglang_cohere import OfflineChat

if __name__ == "__main__":
    bodies = json.loads(sys.argv[2])
    engine = sgl.Engine(model_path=sys.argv[1], enable_custom_logit_processor=True)
    chat = OfflineChat(engine)
    found = {
        "many": [reply["message"] for reply in chat.chat_many(bodies)],
        "one": chat.chat(**bodies[1])["message"],
        "events": [event["type"] for event in chat.chat_stream(**bodies[1])],
    }
    try:
        chat.chat(messages=[])
    except ValueError as error:
        found["error"] = str(error)
    print(json.dumps(found), flush=True)
    engine.shutdown()
