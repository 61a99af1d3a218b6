"""WebRL: Training LLM Web Agents via Self-Evolving Online Curriculum Reinforcement Learning, arXiv:2411.02337.

Each turn's log-ratio to the last phase's policy is regressed on its advantage, which is the paper's loss as remembered.
As in the authors' code, only turns with a positive advantage are trained on. That code also replaces the advantage by
its sign, and this does not. The bounds on replay and on a new task's chance of success are the code's.
"""

import dataclasses
import random
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import advantages, losses, recipes
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import rooms
from rljax.learners import Rollout, Task, task_pool
from rljax.types import Rollouts

PHASE = 3  # steps
TOKENS = 4000
_MOST_KEPT = 8  # groups with a success
# In rooms, a reply is one token. So a token's log-probability, value and advantage below are those of its turn.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromAfar(rooms.Rooms):
    """The house, where a task is a room to start in, and the held-out ones are never trained on."""

    fixed_tasks = False


def starts(split: str, *, validation: bool = False) -> list[Row]:
    """Two of the six farthest rooms for training, and two others for each kind of evaluation."""
    farthest = [room for room in rooms.ROOMS if rooms.distance(room) == rooms.DEPTH]
    random.Random(0).shuffle(farthest)
    first = 0 if split == "train" else 2 + 2 * validation
    return [{"prompt": FromAfar.prompt, "room": room} for room in farthest[first : first + 2]]


def nearby(parents: Sequence[Row], rng: np.random.Generator) -> list[Row]:
    """Stands in for the model that writes tasks. It moves a start through one or two random doors."""
    rows = []
    for parent in parents:
        room = parent["room"]
        for door in rng.choice(rooms.DOORS, rng.integers(1, 3)):
            behind = rooms.PLAN[room][door]
            room = room if behind == rooms.EXIT else behind
        rows.append(parent | {"room": room})
    return rows


@rljax.marks.adds(trained=3)
def with_past_successes(
    rollout: Rollout, tasks: Sequence[Task], memory: dict[str, Rollouts], *, low: float = 0.5, high: float = 0.95
) -> Rollouts:
    """Plays episodes, and adds the turns of earlier successes whose probability now lies from `low` to `high`."""
    fresh = rollout(tasks)
    earlier = memory.get("successes", fresh.replace(correct=np.zeros_like(fresh.correct)).take(slice(1)))
    both = Rollouts.join([fresh, earlier])
    memory["successes"] = both.take(np.argsort(~both.correct.any(1), kind="stable")[:_MOST_KEPT])
    both = both.padded(len(tasks) + _MOST_KEPT)
    is_fresh = np.arange(len(both.tokens))[:, None] < len(tasks)
    both = both.replace(valid=both.valid & (is_fresh | both.correct))
    probabilities = np.exp(rollout.logprobs(both))
    is_familiar = (low < probabilities) & (probabilities <= high)
    return both.adding(trained=both.mask & both.valid[..., None] & (is_fresh[..., None] | is_familiar))


def turn_advantages(values: Array, correct: Array, mask: Array, *, gamma: float = 0.9, lam: float = 0.5) -> Array:
    """A mixture of the one-step advantage and the whole episode's, [P, G, T]. `values` are log-odds of success."""
    chances = jax.nn.sigmoid(values)
    rewards = advantages.token_rewards(correct, mask)
    one_step, _ = advantages.gae(rewards, chances, mask, gamma=gamma, lam=0.0)
    whole, _ = advantages.gae(rewards, chances, mask, gamma=gamma, lam=1.0)
    return lam * one_step + (1 - lam) * whole


def log_ratio_error(logprobs: Array, delayed_logprobs: Array, advantages: Array, *, beta: float = 0.1) -> Array:
    """[P, G, T]. It is zero at the policy that maximises the advantage less `beta` times the KL to the last phase's."""
    return jnp.square(beta * (logprobs - delayed_logprobs) - advantages) / (2 * beta)


def success_error(values: Array, correct: Array) -> Array:
    """The critic's cross-entropy, [P, G, T]."""
    return optax.sigmoid_binary_cross_entropy(values, correct[..., None].astype(values.dtype))


def trained_turns(trained: Array) -> Array:
    return losses.token_mean(trained)


def better_turns(trained: Array, advantages: Array) -> Array:
    return losses.token_mean(trained & (advantages > 0))


def successful_turns(mask: Array, correct: Array) -> Array:
    return losses.token_mean(mask & correct[..., None])


def webrl() -> ConfigDict:
    return recipes.online(
        collect=with_past_successes,
        derive=dict(advantages=turn_advantages),
        losses=dict(
            policy=rljax.term(log_ratio_error, weights=better_turns, rowwise=True),
            value=rljax.term(success_error, weights=trained_turns, rowwise=True),
        ),
        critic=recipes.critic(separate=True),
        delay=PHASE,
    )


def filtered_cloning() -> ConfigDict:
    imitation = rljax.term(losses.negative_log_likelihood, weights=successful_turns, rowwise=True)
    return recipes.online(derive={}, losses=dict(policy=imitation))


def arm(name: str, recipe: ConfigDict, evolves: bool = False) -> Arm:
    run = rooms.config("grpo", {"steps": 1000, "env.max_turns": 5, "eval.samples": 64})
    run.env.make = rljax.bind(FromAfar)
    run.data.source = rljax.bind(starts)
    run.recipe = recipe
    if evolves:
        run.pool.update(every=PHASE, count=8, parents=rljax.bind(task_pool.failed), write=rljax.bind(nearby))
        run.pool.keep = rljax.bind(task_pool.middling, low=0.05, high=0.75)
    return Arm(name, run, uses={"init_from": rooms.START}, tokens=TOKENS)


CLAIM = Claim(
    paper="WebRL",
    statement=(
        "Generating new tasks from failed ones, replaying successes, and keeping updates close to the previous phase's "
        "policy beats filtered behaviour cloning on the given tasks."
    ),
    task=(
        "`rooms` with five moves. The two given tasks start four moves from the exit, so they are seldom solved. The "
        "held-out tasks start in two other such rooms."
    ),
    arms=[arm("WebRL", webrl(), evolves=True), arm("Filtered cloning", filtered_cloning())],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.05),
    versions=2,
    note=(
        "The paper's web tasks are not reproduced. A script stands in for the model that writes tasks, and the "
        "environment's verdict for the learned outcome model. A new task's success rate is estimated by sampling, "
        "which counts against the budget, whereas the paper asks its critic. Negative advantages are not trained on, "
        "because with them success falls to zero on the search seed. In the two runs that were inspected, training "
        "success rises above a half, but held-out success does not rise. The task may be the cause: one room says "
        "nothing about another, so a held-out start is learned only if episodes happen to pass through it."
    ),
)
