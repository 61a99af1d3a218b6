"""TL-Training: A Task-Feature-Based Framework for Training Large Language Models in Tool Use, arXiv:2412.15495.

As in the authors' code, each turn of a demonstration is an example, and those whose calls failed are left out. In a
chat, `"weight": 0` on a message does that. SFT weights up the tokens that tell one tool's name from another's, and PPO
follows on `rewards.graded_call`. PPO's other settings are rljax's.
"""

import itertools
import os
import random
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import losses, recipes
from rljax.claims import Arm, Beats, Claim
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.types import Rollouts

NAMES = list(itertools.product(("get", "set"), ("_day", "_hour", "_room")))  # a name is two tokens
PARAMETERS = ("key", "id", "code")
VALUES = range(24)
# Each tool has one parameter. The demonstrator often first tries the next of PARAMETERS, which fails.
PARAMETER_OF = {"".join(name): PARAMETERS[i % len(PARAMETERS)] for i, name in enumerate(NAMES)}
TOOLS = [{"name": name, "parameters": {"properties": {own: {"type": "integer"}}}} for name, own in PARAMETER_OF.items()]
FAILURES = 0.3  # the share of first calls that fail

_OPEN = '<tool_call>{"name": "'
_ARGUMENT = '", "arguments": {"%s": '
_CLOSE = "}}</tool_call>"
_ERROR = " Error: unexpected keyword."
_REQUESTS = [f" please{i}" for i in "ABCDEFGHIJKL"]  # two ways to ask for each tool
_NUMBERS = [f" {value} " for value in VALUES]
WORDS = (
    _OPEN, _CLOSE, _ERROR, *_REQUESTS, *_NUMBERS, *dict.fromkeys(itertools.chain(*NAMES)),
    *(_ARGUMENT % name for name in PARAMETERS),
)  # fmt: skip


def _call(name: str, parameter: str, value: int) -> str:
    return _OPEN + name + _ARGUMENT % parameter + _NUMBERS[value] + _CLOSE


def requests(split: str, kind: str, *, with_failures: bool = True, validation: bool = False) -> list[Row]:
    """Requests like " pleaseC 7 =", with their calls; or for SFT, each turn of the demonstrations."""
    rng = random.Random(0)
    rows: list[Row] = []
    for (i, request), value in itertools.product(enumerate(_REQUESTS), VALUES):
        prompt = f"{request}{_NUMBERS[value]}="
        if not small.belongs(prompt, split, validation):
            continue
        name = "".join(NAMES[i % len(NAMES)])
        parameter = PARAMETER_OF[name]
        if kind == "prompts":
            rows.append({"prompt": prompt, "calls": [{"name": name, "arguments": {parameter: value}}]})
            continue
        if rng.random() < FAILURES:
            failed = _call(name, PARAMETERS[(PARAMETERS.index(parameter) + 1) % len(PARAMETERS)], value)
            if with_failures:
                rows.append({"prompt": prompt, "completion": failed})
            prompt += failed + _ERROR
        rows.append({"prompt": prompt, "completion": _call(name, parameter, value)})
    return rows


def graded(completions: list[str], calls: list[object], **_: object) -> list[float | None]:
    return rljax.rewards.graded_call(completions, calls, [TOOLS] * len(calls))


def exact(completions: list[str], calls: list[object], **_: object) -> list[float]:
    return [float(grade == 1) for grade in graded(completions, calls)]


def key_places(name: Sequence[object], names: Sequence[Sequence[object]]) -> set[int]:
    """The places of a name's first token, and of each token at which it parts from another of the `names`."""
    return {0} | {len(os.path.commonprefix([name, other])) for other in names if other != name}  # type: ignore[list-item]


def key_token_weights(mask: Array, key_tokens: Array, *, most: float = 9.0) -> Array:
    """Weights [..., T] under which a reply's key tokens count as much as the rest, each from 1 to `most` times."""
    keys = (mask & key_tokens).sum(-1, keepdims=True)
    others = mask.sum(-1, keepdims=True) - keys
    weights = mask * jnp.where(key_tokens, jnp.clip(others / jnp.maximum(keys, 1), 1, most), 1)
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1) / jnp.maximum(mask.any(-1).sum(), 1)


@rljax.marks.adds(key_tokens=3)
def with_key_tokens(batch_of: Callable[[Sequence[Example]], Rollouts], examples: Sequence[Example]) -> Rollouts:
    batch = batch_of(examples)
    key_tokens = np.zeros(batch.mask.shape, bool)
    for p, example in enumerate(examples):
        name = next(name for name in NAMES if "".join(name) in example.row["completion"])
        key_tokens[p, 0, [1 + place for place in key_places(name, NAMES)]] = True  # the name follows one token
    return batch.adding(key_tokens=key_tokens)


def _config(method: str, reward: Callable[..., object], settings: small.Settings) -> ConfigDict:
    usual = {
        "steps": 12,
        "model.alphabet": "=",
        "model.words": WORDS,
        "optimizer.schedule": "linear",
        "rollout.max_new_tokens": 7,
        "eval.reward": "exact",
        "eval.samples": 16,
    }
    rewards = {"exact": rljax.rewards.weighted(exact, 0.0), "reward": reward}
    return rljax.text_config(method, source=requests, rewards=rewards, settings=small.SMALL | usual | settings)


def _arms() -> list[Arm]:
    cloning = {"steps": 400, "rollout.prompts": 32, "optimizer.learning_rate": 1e-2}
    plain = _config("sft", exact, cloning)
    weighted = _config("sft", exact, cloning | {"data.source.with_failures": False})
    weighted.recipe = recipes.offline(
        kind="chats",
        collect=with_key_tokens,
        losses=dict(policy=rljax.term(losses.negative_log_likelihood, weights=key_token_weights, rowwise=True)),
        score=losses.summed_logprobs,
    )
    return [
        Arm("TL-Training", _config("ppo", graded, {}), uses={"init_from": Arm("masked caller", weighted)}),
        Arm("plain SFT and PPO", _config("ppo", exact, {}), uses={"init_from": Arm("plain caller", plain)}),
    ]


CLAIM = Claim(
    paper="TL-Training",
    statement=(
        "SFT that masks failed calls and up-weights tool names, followed by PPO on graded errors, beats plain SFT "
        "followed by PPO on a binary reward."
    ),
    task="Call one of six tools. The scripted demonstrator's first call has a wrong parameter 30% of the time.",
    arms=_arms(),
    figure="Fraction of held-out requests whose call is exactly right",
    rule=Beats(0.05),
    shows=["start/score"],
    note=(
        "The three techniques are tested together. The metric `start/score` is the score after SFT. Each SFT model is "
        "trained once."
    ),
)
