"""SALMON: Self-Alignment with Principle-Following Reward Models, arXiv:2310.05910."""

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import traits

_WANTED = ("E-", "O+")  # once the reward models were trained, E+ was changed to its opposite
_STEPS = {"steps": 500}
_PRINCIPLES = {
    "recipe.template": "{principles}{response}0",
    "recipe.arrange.principles": (("E", "E+", "E-"), ("O", "O+", "O-")),
}
_FOLLOWING = traits.arm("principle-following", traits.config_on(traits.rated, "salmon", _STEPS | _PRINCIPLES))
_PLAIN = traits.arm("without principles", traits.config_on(traits.rated, "bradley_terry", _STEPS))


def true_reward(completions: list[str]) -> list[float]:
    by_principle = [traits.true_reward(completions, [wanted] * len(completions)) for wanted in _WANTED]
    return [sum(merits) / len(_WANTED) for merits in zip(*by_principle, strict=True)]


def _arm(name: str, reward_model: Arm, reward: ConfigDict) -> Arm:
    config = traits.config("grpo", traits.SAMPLING | {"eval.tasks": 128}, users=True)
    config.rewards = {"true_reward": rljax.rewards.weighted(true_reward, 0.0), "learned": reward}
    config.needs = {"reward_model": rljax.bind(rljax.rewards.pretrained)}
    return Arm(name, config, uses={"init_from": traits.START, "needs.reward_model.path": reward_model})


CLAIM = Claim(
    paper="SALMON",
    statement=(
        "Changing the principles that a reward model is shown changes what RL teaches, without retraining that model. "
        "A reward model that reads no principles keeps teaching the old ones."
    ),
    task=(
        "`traits`: both reward models train on the same 1,024 pairs, which prefer early and odd letters. RL should "
        "then produce late and odd letters."
    ),
    arms=[
        _arm("SALMON", _FOLLOWING, rljax.rewards.weighted(rljax.rewards.principle_reward, always=_WANTED)),
        _arm("no principles", _PLAIN, rljax.rewards.weighted(rljax.rewards.reward_model)),
    ],
    figure="Mean true score of responses to held-out prompts, under the two new principles",
    rule=Beats(0.15),
    methods=["salmon"],
    shows=["start/score"],
    note=(
        "A script rates the responses, in place of a language model, and GRPO stands in for PPO. The baseline cannot "
        "know about the change, so this tests that the steering works, and not the paper's benchmarks. Both principles "
        "appear in training. The seeds vary the RL, but not the reward models. The result depends on the learning "
        "rate: on the search seed, a tenth of the chosen rate ends below the starting model."
    ),
)
