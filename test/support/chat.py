"""Checkpoints with Cohere's markers and templates, and a model whose output is scripted."""

import contextlib
import functools
import http.server
import json
import threading
from dataclasses import dataclass

import pytest
import requests
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from sglang_cohere.chat import markers
from sglang_cohere.evals.checkpoint import write_checkpoint
from sglang_cohere.evals.random_model import SMALL, random_tensors
from sglang_cohere.evals.server import Server, serve
from support.external.published import coheres_tokenizer, template_text

KEY = "test-key"
END_OF_TURN_ID = 255001
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Ask.", "parameters": CITY}}
    for name in ("weather", "time")
]
QUESTION = [{"role": "user", "content": "How cold is Oslo?"}]

_FIRST_TOKENS = ["<PAD>", "<UNK>", "<CLS>", "<SEP>", "<MASK_TOKEN>", "<BOS_TOKEN>", "<EOS_TOKEN>"]
_MARKERS = ["<|START_OF_TURN_TOKEN|>", markers.END_OF_TURN, *markers.OPENERS, *markers.CLOSERS]
_MARKERS += [markers.USER, markers.CHATBOT, markers.SYSTEM]
_MARKERS += ["<|START_TOOL_RESULT|>", "<|END_TOOL_RESULT|>", "<|NEW_FILE|>"]

# Ours, in the format of Command R's.
_OLD_TURNS = (
    "{{ bos_token }}{% for m in messages %}<|START_OF_TURN_TOKEN|>"
    "{{ {'user': '<|USER_TOKEN|>', 'assistant': '<|CHATBOT_TOKEN|>'}"
    ".get(m.role, '<|SYSTEM_TOKEN|>') }}"
    "{{ m.content }}{% for c in m.tool_calls %}"
    "{{ '\\n' }}Action: {{ c.function | tojson }}{% endfor %}"
    "<|END_OF_TURN_TOKEN|>{% endfor %}EXTRA<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"
)
COMMAND_R_TEMPLATES = {
    "default": _OLD_TURNS.replace("Action:", "").replace("EXTRA", ""),
    "tool_use": _OLD_TURNS.replace("EXTRA", "{{ tools | tojson }}"),
    "rag": _OLD_TURNS.replace("Action:", "").replace(
        "EXTRA", "<results>{{ documents | tojson }}</results>"
    ),
}


def action(*calls):
    listed = (
        f'\n    {{"tool_call_id": "{n}", "tool_name": "{name}", '
        f'"parameters": {json.dumps(arguments)}}}'
        for n, (name, arguments) in enumerate(calls)
    )
    return f"<|START_ACTION|>[{','.join(listed)}\n]<|END_ACTION|>"


def command_r_with(name):
    """Only the `tool_use` template of these sets is public, so the other two are ours."""
    return {**COMMAND_R_TEMPLATES, "tool_use": template_text(name)}


def named_command_3():
    """As Command R7B has three. Each says which it is, so that a wrong choice shows."""
    text = template_text("cmd3-v1")
    return {
        n: text.replace("# System Preamble", f"# System Preamble ({n})")
        for n in ("default", "tool_use", "rag")
    }


@functools.cache
def small_tokenizer():
    """The text of a tokenizer.json with Cohere's markers, which loads far faster than theirs.

    It has a token for each byte, and for a few words. Its BOS has the id that Cohere's has.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=_FIRST_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{QUESTION[0]['content']} And so on."], trainer)
    tokenizer.add_special_tokens(_MARKERS)
    return tokenizer.to_str()


def write_tokenizer(folder, tokenizer_json, templates, added=None):
    """`added` has a fine-tune's tokens, each with whether it is special."""
    folder.mkdir(exist_ok=True)
    if added:
        stored = json.loads(tokenizer_json)
        last = stored["added_tokens"][-1]
        for number, (text, is_special) in enumerate(added.items(), last["id"] + 1):
            own = {"id": number, "content": text, "special": is_special}
            stored["added_tokens"].append(last | own)
        tokenizer_json = json.dumps(stored)
    (folder / "tokenizer.json").write_text(tokenizer_json, encoding="utf-8")
    config = {
        "tokenizer_class": "CohereTokenizerFast",
        "add_bos_token": True,
        "bos_token": "<BOS_TOKEN>",
    }
    config |= {
        "eos_token": "<|END_OF_TURN_TOKEN|>",
        "pad_token": "<PAD>",
        "chat_template": templates,
    }
    if isinstance(templates, dict):
        config["chat_template"] = [
            {"name": name, "template": text} for name, text in templates.items()
        ]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), coheres_tokenizer(), None)
    return AutoTokenizer.from_pretrained(folder)


@dataclass
class Chatting:
    server: Server
    tokenizer: object

    def says(self, text, **others):
        """The fields of a request that make the model write this."""
        from support.script import Script

        script = self.tokenizer.encode(text, add_special_tokens=False)
        closers = self.tokenizer.convert_tokens_to_ids(list('"}]:{'))
        params = {"script": script, "end": self.tokenizer.eos_token_id, "closers": closers}
        return {"custom_logit_processor": Script.to_str(), "custom_params": params | others}

    @functools.cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.server.url}/v1", api_key=KEY, max_retries=0)

    @functools.cached_property
    def cohere(self):
        import cohere

        return cohere.ClientV2(api_key=KEY, base_url=self.server.url)

    def post(self, route, body, accept="*/*", **options):
        headers = {"Authorization": f"Bearer {KEY}", "Accept": accept}
        return requests.post(
            self.server.url + route, json=body, headers=headers, timeout=120, **options
        )


@contextlib.contextmanager
def chatting_with(folder, templates, *flags, env=None, added=None, is_real=False, context=8192):
    """`is_real` takes Cohere's tokenizer and size of vocabulary, in place of the small ones."""
    from transformers import AutoTokenizer

    tokenizer_json = coheres_tokenizer() if is_real else small_tokenizer()
    tokenizer = AutoTokenizer.from_pretrained(
        write_tokenizer(folder, tokenizer_json, templates, added)
    )
    config = {**SMALL, "vocab_size": 256000 if is_real else len(tokenizer), "hidden_size": 32}
    config |= {"max_position_embeddings": context}
    config |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    write_checkpoint(folder, config, random_tensors(config), shard_bytes=200_000)
    flags = ["--enable-custom-logit-processor", "--api-key", KEY, "--enable-metrics", *flags]
    with serve(folder, *flags, api_key=KEY, env=env) as server:
        yield Chatting(server, tokenizer)


@pytest.fixture(scope="session")
def chatting(tmp_path_factory):
    """Command 3's format, with no parser or template flag, and a fine-tune's added tokens.

    The tests of limits share this server, and they need a vocabulary of the real size.
    """
    added = {"<label>": False, "</label>": False, "<Zürichsee>": False, "<secret>": True}
    folder = tmp_path_factory.mktemp("chatting")
    with chatting_with(folder, named_command_3(), added=added, is_real=True) as served:
        yield served


@contextlib.contextmanager
def scripting_proxy(chatting, script_for, on_reply=lambda body, reply: None):
    """A URL for programs that cannot send a script. `script_for` takes a request's body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/"):
                return self.send_error(403)  # It is for another host.
            headers = {"Authorization": f"Bearer {KEY}"}
            url = chatting.server.url + self.path
            return self.relay(requests.request(self.command, url, headers=headers, timeout=120))

        do_HEAD = do_GET

        def do_POST(self):
            if not self.path.startswith("/"):
                return self.send_error(403)
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            generates = not self.path.partition("?")[0].endswith(("/show", "_tokens"))
            script = chatting.says(script_for(body)) if generates else {}
            reply = chatting.post(self.path, body | script, self.headers["Accept"])
            if generates:
                on_reply(body, reply)
            return self.relay(reply)

        def relay(self, reply):
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def usual_script(body):
    if body.get("documents"):
        return "<|START_RESPONSE|>In <co>Antarctica</co: 0:[1]>.<|END_RESPONSE|>"
    if body.get("messages", QUESTION)[-1]["role"] == "tool":
        return "<|START_RESPONSE|>It is <co>4 degrees</co: 0:[0]>.<|END_RESPONSE|>"
    return "<|START_THINKING|>I will ask.<|END_THINKING|>" + action(("weather", {"city": "Oslo"}))
