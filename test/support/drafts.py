"""Small draft models, plain references for their logits, and a spy on a server's."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.spec import SLIDING
from support.emulated_gpu.graphs import kernel
from support.models import without, write_config, write_model
from support.parity import FLOAT32_LARGEST_ERROR, assert_parity

STEPS = 3


def few_likely_tokens(count):
    """A random draft then guesses some tokens right, and most wrong."""

    def change(tensors):
        tensors["lm_head.weight"][:20] = 0
        tensors["lm_head.weight"][20 + count :] = 0
        tensors["lm_head.weight"] *= 8

    return change


def write_sibling(folder, config, change=None):
    """The model of this config, with enough noise to disagree with it now and then."""

    def blur(tensors):
        generator = torch.Generator().manual_seed(1)
        for name in sorted(name for name in tensors if "down_proj" in name):
            tensors[name] *= 1 + 0.3 * torch.randn(tensors[name].shape, generator=generator)
        if change:
            change(tensors)

    return write_model(folder, config, blur)


def write_eagle_head(folder, config):
    """In the layout of Cohere's own: sliding layers, RMSNorm, and no embedding."""
    head = without(config, "sliding_window_pattern", "tie_word_embeddings")
    head |= {"architectures": ["EagleCohereForCausalLM"], "rms_norm_eps": 1e-6}
    head |= {"num_hidden_layers": 2, "layer_types": [SLIDING] * 2}
    return write_model(folder, head)


def draft_flags(algorithm, path):
    flags = ["--speculative-algorithm", algorithm, "--speculative-draft-model-path", path]
    flags += ["--speculative-num-steps", STEPS, "--speculative-num-draft-tokens", STEPS + 1]
    return [*flags, "--speculative-eagle-topk", 1]


def generate(server, ids, fields=None, **sampling):
    body = {"input_ids": ids, "sampling_params": {"ignore_eos": True, **sampling}, **(fields or {})}
    return server.post("/generate", body)


def tokens_of(reply):
    return [token for _, token, _ in reply["output_token_logprobs"]]


def assert_greedy(served, replies):
    for reply in replies:
        tokens = tokens_of(reply)
        expected = served.reference.logprobs(reply["prompt"] + tokens[:-1])[-len(tokens) :]
        assert tokens == expected.argmax(1).tolist()
    assert_parity(served, replies)


def standalone_logits(draft, tokens):
    """[step, vocabulary]: the draft's greedy chain after these tokens."""
    rows = []
    for _ in range(STEPS):
        tokens = [*tokens, *(int(row.argmax()) for row in rows[-1:])]
        rows.append(draft.logits(tokens, [len(tokens) - 1])[0])
    return torch.stack(rows)


class EagleReference:
    """transformers' Cohere2 layers, fed each token beside the state that came before it."""

    def __init__(self, path, target):
        from transformers import Cohere2Config, Cohere2Model

        settings = json.loads((path / "config.json").read_text())
        # transformers counts a token's own key as part of the window.
        settings["sliding_window"] += 1
        self._body = Cohere2Model(Cohere2Config(**without(settings, "dtype", "model_type")))
        width = settings["hidden_size"]
        self._body.norm = nn.RMSNorm(width, settings["rms_norm_eps"])
        for layer in self._body.layers:
            layer.input_layernorm = nn.RMSNorm(width, settings["rms_norm_eps"])
        self._body.fc = nn.Linear(2 * width, width)
        self._body.embed_tokens = None
        self._body.load_state_dict({n.removeprefix("model."): t for n, t in read_tensors(path)})
        self._scale = settings["logit_scale"]
        self._target = target.model

    @torch.no_grad()
    def logits(self, tokens):
        states = self._target.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        read = tokens[1:]
        rows = []
        for _ in range(STEPS):
            embedded = self._target.model.embed_tokens(torch.tensor(read))
            x = self._body.fc(torch.cat([embedded, states], dim=1))
            final = self._body(inputs_embeds=x[None]).last_hidden_state[0, -1:]
            rows.append(self._scale * self._target.lm_head(final)[0])
            states = torch.cat([states, final])
            read = [*read, int(rows[-1].argmax())]
        return torch.stack(rows)


class DflashDraft:
    """A one-layer draft with a small vocabulary, saved as the speculators library saves it."""

    _MASK = 7
    _STATES = (1, 2)
    _TOKENS = torch.arange(10, 40, 2)

    def __init__(self, folder, target):
        width, size = target["hidden_size"], 64
        layer = {"model_type": "llama", "hidden_size": width, "vocab_size": target["vocab_size"]}
        layer |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        layer |= {"head_dim": size, "intermediate_size": size, "rms_norm_eps": 1e-6}
        layer |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
        config = {"architectures": ["DFlashDraftModel"], "speculators_model_type": "dflash"}
        config |= {"transformer_layer_config": layer, "draft_vocab_size": len(self._TOKENS)}
        config |= {"aux_hidden_state_layer_ids": self._STATES, "mask_token_id": self._MASK}
        self.path = write_config(folder, config | {"block_size": STEPS + 1})

        shapes = {"fc": (width, 2 * width), "lm_head": (len(self._TOKENS), width)}
        shapes |= dict.fromkeys(("hidden_norm", "norm"), (width,))
        inner = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
        inner |= {f"self_attn.{name}_norm": (size,) for name in "qk"}
        inner |= {f"self_attn.{name}_proj": (size, width) for name in "qkv"}
        inner |= {f"mlp.{name}_proj": (size, width) for name in ("gate", "up")}
        inner |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), (width, size))
        shapes |= {f"layers.0.{name}": shape for name, shape in inner.items()}
        generator = torch.Generator().manual_seed(0)
        self._weights = {
            name: torch.randn(shape, generator=generator) / shape[-1] ** 0.5 + (len(shape) == 1)
            for name, shape in shapes.items()
        }
        saved = {f"{name}.weight": weight for name, weight in self._weights.items()}
        saved["d2t"] = self._TOKENS - torch.arange(len(self._TOKENS))
        save_file(saved, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, target, tokens):
        """A block of masks reads the model's states, and the whole of itself."""
        body = target.model.model
        states = []
        hooks = [
            body.layers[index - 1].register_forward_hook(lambda *call: states.append(call[-1][0]))
            for index in self._STATES
        ]
        body(torch.tensor([tokens[:-1]]))
        for hook in hooks:
            hook.remove()
        context = self._norm("hidden_norm", self._times("fc", torch.cat(states, dim=1)))
        x = body.embed_tokens(torch.tensor([tokens[-1], *[self._MASK] * STEPS]))
        read = torch.cat([context, self._norm("input_layernorm", x)])
        q, k, v = (self._times(f"self_attn.{name}_proj", read) for name in "qkv")
        q, k = (
            self._rotate(self._norm("self_attn.q_norm", q)),
            self._rotate(self._norm("self_attn.k_norm", k)),
        )
        weights = (q[-len(x) :] @ k.T / k.shape[1] ** 0.5).softmax(1)
        x = x + self._times("self_attn.o_proj", weights @ v)
        normed = self._norm("post_attention_layernorm", x)
        gate, up = (self._times(f"mlp.{name}_proj", normed) for name in ("gate", "up"))
        x = x + self._times("mlp.down_proj", nn.functional.silu(gate) * up)
        logits = torch.zeros(STEPS, body.config.vocab_size)
        logits[:, self._TOKENS] = self._times("lm_head", self._norm("norm", x[1:]))
        return logits

    def _weight(self, name):
        return self._weights.get(name, self._weights.get(f"layers.0.{name}"))

    def _times(self, name, x):
        return x @ self._weight(name).T

    def _norm(self, name, x):
        return nn.functional.rms_norm(x, x.shape[1:], self._weight(name), 1e-6)

    @staticmethod
    def _rotate(x):
        half = x.shape[1] // 2
        angles = torch.outer(torch.arange(len(x)), 10000 ** -(torch.arange(half) / half))
        turned = torch.complex(*x.split(half, dim=1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], dim=1)


class Spy:
    """Collects every row of logits that a server's draft computes."""

    def __init__(self, folder):
        self._folder = folder
        hook = {"target_modules": ["model"], "hook_factory": f"{__name__}:start_spying"}
        self.flags = ["--forward-hooks", json.dumps([{**hook, "config": {"folder": str(folder)}}])]
        folder.mkdir()

    def take(self):
        files = list(self._folder.iterdir())
        rows = torch.cat([torch.load(file) for file in files])
        for file in files:
            file.unlink()
        return rows


def start_spying(settings):
    """SGLang calls this in the scheduler."""
    from sglang.srt.models.dflash import DFlashDraftModel

    from sglang_cohere.host.cpu.drafting.runner import DraftRunner
    from sglang_cohere.models.eagle import EagleCohereForCausalLM

    @kernel
    def save(logits):
        folder = Path(settings["folder"])
        name = f"{torch.distributed.get_rank()}-{len(list(folder.iterdir()))}"
        # A graph's padding may be NaN.
        torch.save(logits.nan_to_num(), folder / name)

    def watch(owner, name, logits_of):
        stock = getattr(getattr(owner, name), "stock", getattr(owner, name))

        @functools.wraps(stock)
        def watched(model, *arguments, **keywords):
            result = stock(model, *arguments, **keywords)
            save(logits_of(model, result))
            return result

        watched.stock = stock
        setattr(owner, name, watched)

    def through_own_head(model, result):
        return result.hidden_states @ model.own_lm_head.weight[: model.config.vocab_size].T

    watch(DraftRunner, "run", lambda _, result: result[0])
    watch(EagleCohereForCausalLM, "forward", lambda _, result: result.next_token_logits)
    watch(DFlashDraftModel, "forward", through_own_head)


def count_matching_chains(found, reply, reference_logits, repeats=lambda _: []):
    """Follows the reply step by step. Returns the draft's chains that were found, and all of them.

    A whole chain from `repeats` takes the draft's place.
    """
    tokens = reply["prompt"] + tokens_of(reply)
    known = len(reply["prompt"]) + 1
    matched = steps = 0
    while known + STEPS < len(tokens):
        if len(chain := torch.tensor(repeats(tokens[:known]))) < STEPS:
            expected = reference_logits(tokens[:known])
            distances = (expected[:, None] - found).abs().amax(2).amin(1)
            matched += bool(distances.max() < FLOAT32_LARGEST_ERROR)
            steps += 1
            chain = expected.argmax(1)
        is_right = chain == torch.tensor(tokens[known : known + STEPS])
        known += 1 + int(is_right.cumprod(0).sum())
    return matched, steps
