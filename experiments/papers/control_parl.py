"""PARL: A Unified Framework for Policy Alignment in Reinforcement Learning from Human Feedback, arXiv:2308.02585."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control.tabular import MDP, best_policy, optimal_q, random_mdp
from rljax.experiments.papers.tasks import tabular
from rljax.experiments.papers.tasks.tabular import Episodes
from rljax.types import Metrics

GAMMA = 0.9
HORIZON = 8
PAIRS = 128  # that are compared for each update
UPDATES = 60
TEMPERATURE = 0.3


def inner_policy(mdp: MDP, rewards: Array) -> Array:
    """The lower level: the best policy for the learned rewards. Entropy makes it unique, and differentiable."""
    q = optimal_q(mdp._replace(rewards=rewards), gamma=GAMMA, temperature=TEMPERATURE)
    return best_policy(q, temperature=TEMPERATURE)


def pair_losses(rewards: Array, mdp: MDP, pairs: Episodes, prefers_first: Array, bilevel: bool, mean: Array) -> Array:
    """For each of N pairs of episodes [N, 2, H], a number whose gradient estimates that of the upper level's loss.

    That loss is Bradley and Terry's, on pairs that the lower level's policy plays. So its gradient has a second term,
    for how the rewards change which pairs are played. `mean` is that term's baseline, which adds no bias.
    """
    returns = rewards[pairs.states, pairs.actions].sum(-1)
    losses = optax.sigmoid_binary_cross_entropy(returns[:, 0] - returns[:, 1], prefers_first)
    if not bilevel:
        return losses
    logprobs = jnp.log(inner_policy(mdp, rewards)[pairs.states, pairs.actions]).sum((1, 2))
    return losses + jax.lax.stop_gradient(losses - mean) * (logprobs - jax.lax.stop_gradient(logprobs))


@functools.partial(jax.jit, static_argnames="bilevel")
def update(
    learned: tuple, mdp: MDP, pairs: Episodes, prefers_first: Array, rate: float, bilevel: bool
) -> tuple[tuple, Array]:
    """One step of Adam for each learner, and the policies for the new rewards."""

    def one(learned: tuple, mdp: MDP, pairs: Episodes, prefers_first: Array) -> tuple[tuple, Array]:
        rewards, moments, mean = learned
        loss, gradient = jax.value_and_grad(lambda x: pair_losses(x, mdp, pairs, prefers_first, bilevel, mean).mean())(
            rewards
        )
        change, moments = optax.scale_by_adam().update(gradient, moments)
        rewards -= rate * change
        return (rewards, moments, 0.7 * mean + 0.3 * loss), inner_policy(mdp, rewards)

    return jax.vmap(one)(learned, mdp, pairs, prefers_first)


def run(rng: np.random.Generator, smoke: bool, *, bilevel: bool, rate: float) -> Metrics:
    count = 2 if smoke else 32
    mdp = tabular.stacked([random_mdp(rng) for _ in range(count)])
    rewards = jnp.zeros(mdp.rewards.shape)
    learned = (rewards, jax.vmap(optax.scale_by_adam().init)(rewards), np.full(count, np.log(2), np.float32))
    policy = np.full(rewards.shape, 1 / mdp.actions)
    curve = []
    for _ in range(2 if smoke else UPDATES):
        played = tabular.play(rng, mdp, policy, 2 * PAIRS, HORIZON)
        pairs = jax.tree.map(lambda array: array.reshape(count, PAIRS, 2, HORIZON), played)
        prefers_first = (pairs.rewards.sum(-1) + rng.gumbel(size=(count, PAIRS, 2))).argmax(-1) == 0
        learned, policy = update(learned, mdp, pairs, prefers_first.astype(float), rate, bilevel)
        curve.append(tabular.scores(mdp, policy, gamma=GAMMA).mean())
    return {"figure": np.mean(curve), "last": curve[-1], "preference_loss": float(learned[2].mean())}


def arm(name: str, bilevel: bool) -> Arm:
    return Arm(name, measure=tabular.tuned(functools.partial(run, bilevel=bilevel), rate=(0.03, 0.1, 0.3, 1, 3)))


CLAIM = Claim(
    paper="PARL",
    statement=(
        "A reward is learned from fewer preferences if its gradient includes its effect on the policy, whose episodes "
        "are the ones compared."
    ),
    task=(
        "32 random MDPs of 10 states. For each of 60 updates, a noisy script compares 128 pairs of the current "
        "policy's episodes."
    ),
    arms=[arm("PARL", True), arm("Alternating", False)],
    figure=f"Exact true return, {tabular.SCALE}, averaged over the updates",
    metric="figure",
    rule=Beats(0.02),
    versions=2,
    shows=["last", "preference_loss", "rate"],
    note=(
        "The extra gradient term lowers the return, with 16 pairs as with 128. It moves the policy towards episodes "
        "whose comparisons are easy to predict, which need not be good episodes. Tables stand in for the paper's "
        "robots and networks, so the inner problem is solved and differentiated exactly. No code from the authors was "
        "found."
    ),
)
