"""Tülu 3: Pushing Frontiers in Open Language Model Post-Training, arXiv:2411.15124."""

import itertools
import random

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.rewards import follows_instructions

_WORDS = ("ant", "bee", "cow", "dog", "elk", "fox", "gnu", "hen")
_KINDS = ["keywords:existence", "keywords:forbidden_words", "length_constraints:number_words"]


def _request(wanted: str, banned: str, relation: str, count: int) -> Row:
    """The prompt "+ant,-bee,<4=" asks for fewer than four words, with "ant" and without "bee"."""
    prompt = f"+{wanted},-{banned},{'<' if relation == 'less than' else '>'}{count}="
    kwargs = [{"keywords": [wanted]}, {"forbidden_words": [banned]}, {"relation": relation, "num_words": count}]
    return {"prompt": prompt, "instruction_id_list": _KINDS, "kwargs": kwargs}


def _obeys(row: Row, reply: str) -> float:
    return follows_instructions([reply], [_KINDS], [row["kwargs"]])[0] or 0.0


def _reply(row: Row, rng: random.Random) -> str:
    """A writer who tries three times to obey, and then gives up."""
    tries = ["".join(f"{word}," for word in rng.choices(_WORDS, k=rng.randint(1, 5))) for _ in range(3)]
    return max(tries, key=lambda reply: _obeys(row, reply))


def _pair(row: Row, rng: random.Random) -> Row:
    """Two replies, ranked by a judge who heeds the instructions half of the time, and otherwise tosses a coin."""
    replies = [_reply(row, rng), _reply(row, rng)]
    if rng.random() < 0.5:
        replies.sort(key=lambda reply: -_obeys(row, reply))
    return {"prompt": row["prompt"], "chosen": replies[0], "rejected": replies[1]}


def requests(split: str, kind: str = "prompts", *, validation: bool = False) -> list[Row]:
    rng = random.Random(f"{split} {kind}")
    choices = itertools.product(itertools.permutations(_WORDS, 2), ("less than", "at least"), (3, 4))
    rows = [_request(*words, relation, count) for words, relation, count in choices]
    rows = [row for row in rows if small.belongs(row["prompt"], split, validation)]
    if kind == "prompts":
        return rows
    if kind == "chats":
        return [{"prompt": row["prompt"], "completion": _reply(row, rng)} for row in rows * 30]
    pairs = [_pair(row, rng) for row in rows * 8]
    return [pair for pair in pairs if pair["chosen"] != pair["rejected"]]


def _config(method: str, settings: small.Settings) -> ConfigDict:
    usual = {
        "model.alphabet": "+-<>34=",
        "model.words": tuple(f"{word}," for word in _WORDS),
        "rollout.prompts": 32,
        "rollout.max_new_tokens": 6,
        "eval.reward": "follows_instructions",
        "eval.samples": 16,
        "data.max_tokens": 32,
    }
    settings = small.SMALL | usual | settings
    return rljax.text_config(method, source=requests, rewards=[follows_instructions], settings=settings)


_PER_TOKEN = {"steps": 30, "recipe.losses.policy.per_token": True, "recipe.losses.policy.beta": 5.0}
_SFT = Arm(
    "Tülu's SFT", _config("sft", {"steps": 300, "optimizer.learning_rate": 5e-3, "optimizer.schedule": "linear"})
)
_DPO = Arm("Tülu's DPO", _config("dpo", _PER_TOKEN), uses={"init_from": _SFT})
_RLVR = {"steps": 30, "rollout.prompts": 64, "rollout.group_size": 1, "recipe.derive.token_rewards,kl_coef.beta": 0.005}

CLAIM = Claim(
    paper="Tülu 3 (RLVR)",
    statement="After SFT and DPO, PPO on a verifiable reward further improves instruction following.",
    task=(
        "Write lists of words under three of IFEval's constraints. The demonstrations often violate the constraints, "
        "and the preferences respect them only half of the time."
    ),
    arms=[
        Arm("RLVR", _config("ppo", _RLVR), uses={"init_from": _DPO}),
        Arm("more DPO", _config("dpo", _PER_TOKEN | {"recipe.minibatches": 4}), uses={"init_from": _DPO}),
    ],
    figure="Fraction of held-out responses that satisfy all their constraints",
    rule=Beats(0.05),
    shows=["start/score"],
    note=(
        "The published scores are not reproduced. The paper's baseline is the DPO model, whose score is the metric "
        "`start/score`. Here the baseline continues DPO, with as many responses and updates as RLVR. Scripts write the "
        "demonstrations and the preferences. The critic is initialised to zero, not from a reward model."
    ),
)
