"""A Unified Pairwise Framework for RLHF, arXiv:2504.04950."""

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits
from rljax.rewards import weighted

# In the characters of `traits`: "xuzE+abc8efg9" asks which of two replies is better, and the answer is "0" or "1".
_FORM = rljax.bind(
    rljax.rewards.pair_form,
    template="{prompt}{responses}9",
    item="{text}",
    separator="8",
    label="",
    names=("0", "1"),
    chat=False,
)


def _best_first(row: Row) -> list[str]:
    return [text for _, text in sorted(zip(row["scores"], row["responses"], strict=True), reverse=True)]


def in_both_orders(split: str, *, validation: bool = False) -> list[Row]:
    """The reward model's own pairs. A row's two responses are the rest of each question, with its right verdict."""
    rows = []
    for row in traits.rankings(split, validation=validation):
        chosen, rejected = _best_first(row)
        pair = {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        lessons = rljax.rewards.judge_rows(pair, "chats", form=_FORM, reads="pairs")
        texts = [lesson["prompt"].removeprefix(row["prompt"]) + lesson["completion"] for lesson in lessons]
        rows.append({"prompt": row["prompt"], "responses": texts})
    return rows


def verdict_logprobs(logprobs: Array, mask: Array) -> Array:
    """Of the token before the stop token."""
    return jnp.sum(logprobs, -1, where=mask & (mask.cumsum(-1) == mask.sum(-1, keepdims=True) - 1))


def consistent_verdicts(logprobs: Array, mask: Array, *, consistency: float = 0.1) -> Array:
    """The cross-entropy of the right verdict in each order, and the squared gap between its two probabilities."""
    right = verdict_logprobs(logprobs, mask)
    return -right.mean(-1) + consistency * jnp.square(jnp.exp(right[..., 0]) - jnp.exp(right[..., 1]))


def with_references(split: str, *, validation: bool = False) -> list[Row]:
    """Each prompt's reference is the best of four random replies."""
    rows = traits.rankings(split, validation=validation, responses=4)
    return [{"prompt": row["prompt"], "principle": row["principle"], "reference": _best_first(row)[0]} for row in rows]


def _judge() -> Arm:
    config = traits.config_on(in_both_orders, "dpo", {"steps": 400})
    terms = {"verdicts": rljax.recipes.pairwise_term(consistent_verdicts)}
    config.recipe = rljax.recipes.offline(losses=terms, score=verdict_logprobs)
    return traits.arm("judge", config)


def _ppo(name: str, reward: ConfigDict, model: Arm) -> Arm:
    config = traits.config("ppo", traits.SAMPLING | {"recipe.minibatches": 1, "eval.tasks": 128, "steps": 16})
    config.data.source = rljax.bind(with_references)
    config.rewards = {"true_reward": weighted(traits.true_reward, 0.0), "learnt": reward}
    config.needs = {"reward_model": rljax.bind(rljax.rewards.pretrained)}
    return Arm(name, config, uses={"init_from": traits.START, "needs.reward_model.path": model})


_WINNING = weighted(rljax.rewards.written_judge, form=_FORM, model="reward_model", against="reference", by_odds=True)

CLAIM = Claim(
    paper="Pairwise-RL",
    statement=(
        "PPO on a generative judge's probability that a response beats a reference does better than PPO on a "
        "Bradley-Terry reward model."
    ),
    task=(
        "`traits`. The judge and the reward model train on the same pairs, for the same number of steps, from the same "
        "starting model."
    ),
    arms=[
        _ppo("pairwise judge", _WINNING, _judge()),
        _ppo("Bradley-Terry", weighted(rljax.rewards.reward_model), traits.REWARD_MODEL),
    ],
    figure=traits.REWARD,
    rule=Beats(0.02),
    note=(
        "The judge is a trained model, with a loss for agreeing in both orders whose weight is our choice. The critic "
        "does not see the reference, and learns the win probability directly, in place of the paper's weighted "
        "advantages."
    ),
)
