"""A generation backend that plays scripted turns, and tools and environments for the tests."""

import json
import os
from contextlib import contextmanager
from functools import cache

import numpy as np
from tokenizers import AddedToken

from preferent.text.generation.backend import FinishedCompletion, GenerationBackend, SampledCompletion
from preferent.text.rollout.collector import RolloutCollector
from tests import tiny
from tests.text.chat_templates import TEMPLATE_NAMES, make_tokenizer, read_template

# One for each way of writing calls and results. PREFERENT_ALL_TEMPLATES=1 selects every template with calls.
_DISTINCT_TEMPLATES = (
    "deepseekv3_v4 deepseekv3_v6 deepseekv4_1_flash gemma4 gemma4_v6 glm4moe glm5_3 gptoss inkling laguna_v4 "
    "lfm2_2_5_v3 lfm3 llama3_1 minicpm5 mistral_7b_v0_3 mistral_large_4 muse_spark nemotron_3_nano "
    "olmo3_instruct qwen2_5 qwen3 qwen3_5_think qwen3_coder smollm3"
)
USES_ALL_TEMPLATES = bool(os.environ.get("PREFERENT_ALL_TEMPLATES"))
TOOL_TEMPLATE_NAMES = (
    [name for name in TEMPLATE_NAMES if "tool" in read_template(name)]
    if USES_ALL_TEMPLATES
    else _DISTINCT_TEMPLATES.split()
)


def add(left: int, right: int) -> int:
    """Add two integers.

    Args:
        left: The first term.
        right: The second term.
    """
    return left + right


def echo(text: str) -> str:
    """Return the text.

    Args:
        text: Any text.
    """
    return text


class Counter:
    def reset(self, target, **_):
        self.target, self.value = target, 0
        return f" Count to {target}."

    def increment(self, amount: int) -> int:
        """Increase the counter.

        Args:
            amount: The increase.
        """
        self.value += amount
        return self.value

    def get_reward(self):
        return float(self.value == self.target)


def format_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def list_results(context):
    """Return the tool results in a text that Qwen's template rendered."""
    return [part.partition("\n</tool_response>")[0] for part in context.split("<tool_response>\n")[1:]]


@cache
def save_qwen_model(directory):
    """As in Qwen's tokenizer, the tags around calls and results are added tokens, but not special ones."""
    tokenizer = make_tokenizer("qwen2_5")
    tokenizer.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<tool_response>", "</tool_response>")]
    )
    return tiny.save_model(directory, tokenizer=tokenizer)


class ScriptedBackend(GenerationBackend):
    """`policy(context, member_index)` returns a turn's text, without its terminator."""

    def __init__(self, renderer, policy, terminator="<|im_end|>"):
        self.requests = []
        self._renderer, self._policy, self._terminator = renderer, policy, terminator
        self._pending = []

    @contextmanager
    def open_session(self):
        yield self

    @property
    def has_pending(self):
        return bool(self._pending)

    def submit(self, request):
        self.requests.append(request)
        self._pending.append(len(self.requests) - 1)
        return self._pending[-1]

    def step(self):
        request_id = self._pending.pop(0)
        request, tokenizer = self.requests[request_id], self._renderer.tokenizer.backend_tokenizer
        context = tokenizer.decode(request.prompt_ids.tolist(), skip_special_tokens=False)
        finished = []
        for member_index in range(request.group_size):
            text = self._policy(context, member_index) + self._terminator
            ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
            text, message = self._renderer.parse_completion(request.prompt_ids, ids, False)
            completion = SampledCompletion(ids, np.zeros(len(ids), np.float32), 0.0, text, message, "stop", 0)
            finished.append(FinishedCompletion(request_id, member_index, completion))
        return finished

    def update_weights(self, policy_version):
        pass


def script_policies(monkeypatch, *policies):
    """Each backend that a command builds plays the next policy, and later ones play the last."""
    remaining, backends = list(policies), []

    def build_backend(collector, *_, **__):
        backends.append(
            ScriptedBackend(collector._renderer, remaining.pop(0) if remaining[1:] else remaining[0])
        )
        return backends[-1]

    monkeypatch.setattr(RolloutCollector, "build_backend", build_backend)
    return backends
