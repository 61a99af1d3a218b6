"""Semi-off-Policy Reinforcement Learning for Vision-Language Slow-thinking Reasoning, arXiv:2507.16814."""

import random
from collections.abc import Sequence

from rljax.chat.messages import Message
from rljax.claims import Arm, Beats, Claim
from rljax.config import bind
from rljax.experiments.papers.tasks import quartets

_DESCRIPTIONS = 4
_REASONINGS = 8
_STEPS = 60


class Guesser:
    """A reasoner that never miscounts, and that makes up any colour which a description leaves out."""

    def replies(self, chats: Sequence[list[Message]], max_new_tokens: int, seed: int) -> list[str]:
        rng = random.Random(seed)
        replies = []
        for (message,) in chats:
            description = message["content"].removesuffix(quartets.PARITY).ljust(4)[:4]
            colours = "".join(x if x in quartets.COLOURS else rng.choice(quartets.COLOURS) for x in description)
            replies.append(f"{colours}{quartets.warm(colours)}={quartets.answer_to(quartets.PARITY, colours)}")
        return replies


def guesser() -> Guesser:
    return Guesser()


def _imitating(name: str, threshold: float) -> Arm:
    settings = {
        "steps": _STEPS,
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "linear",
        "rollout.group_size": _DESCRIPTIONS,
        "recipe.epochs": 4,
        "recipe.collect.reasonings": _REASONINGS,
        "recipe.collect.describe": quartets.DESCRIBE,
        "recipe.collect.ask": "{description}{question}",
        "recipe.derive.valid.threshold": threshold,
    }
    run = quartets.config("sophia", settings)
    run.recipe.models.reasoner = bind(guesser)
    return quartets.arm(name, run)


_GRPO = {
    "steps": _STEPS,
    "optimizer.schedule": "linear",
    "rollout.group_size": _DESCRIPTIONS * _REASONINGS,
    "recipe.epochs": 4,
}

CLAIM = Claim(
    paper="SOPHIA",
    statement=(
        "Imitating a text model's correct reasoning from good image descriptions beats selecting that reasoning by its "
        "outcome alone, which beats GRPO."
    ),
    task=(
        "`quartets`: is the number of warm-coloured shapes even? The policy's descriptions omit some colours, and a "
        "reasoner that invents them is right half of the time."
    ),
    arms=[
        _imitating("sophia", threshold=0.75),
        _imitating("by outcome alone", threshold=0.0),
        quartets.arm("grpo", quartets.config("grpo", _GRPO)),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.03),
    methods=["sophia"],
    versions=2,
    shows=["start/score"],
    note=(
        "A script stands in for the text model. Its responses are equally long, so the choice of the shortest is not "
        "tested. GRPO samples as many responses as the script writes. SOPHIA is well ahead of both baselines on every "
        "seed. The claim fails on the lead between the two baselines, because GRPO falls to 0 on one seed, which "
        "widens its standard error. With 4 reasonings and 40 steps, SOPHIA's own lead is within the noise (0.65, 0.60 "
        "and 0.46 on seeds 0 to 2)."
    ),
)
