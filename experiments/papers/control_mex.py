"""Maximize to Explore: One Objective Fusing Estimation, Planning, and Exploration, arXiv:2305.18258.

This is the paper's model-based algorithm, with a table as the model.
"""

import functools
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import Array

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.types import Metrics

SIZE = 10
EPISODES = 300
SEAS = 8  # for each seed, each with its own meaning of the actions
SOFTNESS = 0.05  # of the value's maximum over actions, so that the gradient also reaches those that look worse
OPTIMIZER = optax.adam(0.05, eps=1e-20)

# Arrays by [row, column, action]: the "reward", and the logits of the "next" column, or else counts of those.
Table = dict[str, Array]


def action_values(model: Table, softness: float) -> Array:
    """The model's optimal Q [row, column, action]."""

    def earlier(values: Array, row: Table) -> tuple[Array, Array]:
        q = row["reward"] + jax.nn.softmax(row["next"]) @ values
        return softness * jax.nn.logsumexp(q / softness, -1) if softness else q.max(-1), q

    return jax.lax.scan(earlier, jnp.zeros(SIZE), model, reverse=True)[1]


def objective(model: Table, seen: Table, weight: Array) -> Array:
    """The log-likelihood of all steps so far, plus `weight` times the value that the model promises from the start."""
    visits = seen["next"].sum(-1)
    of_rewards = seen["reward"] * model["reward"] - visits * model["reward"] ** 2 / 2
    of_moves = seen["next"] * jax.nn.log_softmax(model["next"])
    promised = SOFTNESS * jax.nn.logsumexp(action_values(model, SOFTNESS)[0, 0] / SOFTNESS)
    return of_rewards.sum() + of_moves.sum() + weight * promised


def played(q: Array, seen: Table, sea_key: Array, key: Array, epsilon: Any) -> tuple[Table, Array]:
    """The counts after one more episode, and its return."""
    env, params = gymnax.make("DeepSea-bsuite", size=SIZE)
    _, start = env.reset_env(key, params)
    start = start.replace(action_mapping=jax.random.bernoulli(sea_key, 0.5, (SIZE, SIZE)).astype(int))

    def step(before: tuple[Any, Table], keys: Array) -> tuple[tuple[Any, Table], Array]:
        state, seen = before
        coin_key, action_key, env_key = keys
        values = q[state.row, state.column]
        is_allowed = (values == values.max()) | jax.random.bernoulli(coin_key, epsilon)
        action = jax.random.categorical(action_key, jnp.log(is_allowed))
        _, after, reward, *_ = env.step_env(env_key, state, action, params)
        place = (state.row, state.column, action)
        seen = {"reward": seen["reward"].at[place].add(reward), "next": seen["next"].at[*place, after.column].add(1)}
        return (after, seen), reward

    (_, seen), rewards = jax.lax.scan(step, (start, seen), jax.random.split(key, (SIZE, 3)))
    return seen, rewards.sum()


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None))
def last_return(key: Array, weight: Array, epsilon: Array) -> Array:
    """Learns one sea, and returns what the last model's greedy policy earns there."""
    sea_key, play_key = jax.random.split(key)
    zeros = {"reward": jnp.zeros((SIZE, SIZE, 2)), "next": jnp.zeros((SIZE, SIZE, 2, SIZE))}

    def episode(before: tuple[Any, Table], inputs: tuple[Array, Array]) -> tuple[tuple[Any, Table], Array]:
        fit, seen = before

        def climb(_: Array, fit: tuple[Table, Any]) -> tuple[Table, Any]:
            model, moments = fit
            changes, moments = OPTIMIZER.update(jax.grad(lambda model: -objective(model, seen, weight))(model), moments)
            model = jax.tree.map(jnp.add, model, changes)
            return model | {"reward": model["reward"].clip(-1, 1)}, moments

        fit = jax.lax.fori_loop(0, 20, climb, fit)
        seen, total = played(action_values(fit[0], 0), seen, sea_key, *inputs)
        return (fit, seen), total

    epsilons = jnp.full(EPISODES + 1, epsilon).at[-1].set(0)
    start = ((zeros, OPTIMIZER.init(zeros)), zeros)
    _, returns = jax.lax.scan(episode, start, (jax.random.split(play_key, EPISODES + 1), epsilons))
    return returns[-1]


def measure(trial: Trial, *, weight: float, epsilon: float) -> Metrics:
    keys = jax.random.split(jax.random.key(trial.seed), 1 if trial.smoke else SEAS)
    return {"return": float(last_return(keys, weight, epsilon).mean())}


CLAIM = Claim(
    paper="MEX",
    statement=(
        "Maximising a single objective, the model's likelihood plus a multiple of the value that it predicts, explores "
        "where the likelihood alone does not."
    ),
    task="bsuite's DeepSea of size 10, in 300 episodes. Random play finds the treasure once in 1,024 episodes.",
    arms=[
        Arm("MEX", measure=functools.partial(measure, weight=0.3, epsilon=0.0)),
        Arm("Likelihood alone", measure=functools.partial(measure, weight=0.0, epsilon=0.2)),
    ],
    figure="Return of the final policy, averaged over 8 seas; the treasure is worth 0.99",
    metric="return",
    rule=Beats(0.2),
    note=(
        "The model is a table, fitted by Adam at the same learning rate in both arms. The baseline takes a random "
        "action 20% of the time. The paper's deep versions, which build on MBPO and TD3, are not tested."
    ),
)
