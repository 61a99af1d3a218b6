"""AMFT: Aligning LLM Reasoners by Meta-Learning the Optimal Imitation-Exploration Balance, arXiv:2508.06944.

The loss is `(1 - mu) RL + mu SFT`. A controller moves `mu` along the gradient of the reward on other prompts, taken
through one step of gradient descent, and by the gap between the entropy and its first value.

Departures from the authors' code: RL is GRPO, and not PPO. The other prompts are half of the step's own, and their
measure is the reward and not a cross-entropy. The gradient's sign is as derived here, where theirs is the opposite. It
is divided by the norms of its factors, and both rates are raised, since theirs would not move `mu` in so short a run.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax import advantages, losses, recipes
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import programs
from rljax.learners import Rollout, Task, Trainee
from rljax.types import Metrics, Rollouts

FIRST_MU = 0.5
MU_RANGE = (0.05, 0.95)
_MISREAD = programs.WORDS[:13]  # the words that the expert always gets wrong


def problems(split: str, *, validation: bool = False) -> list[Row]:
    """Each has a `demonstration`, by an expert who takes some of the easiest words for their neighbours."""
    rows = programs.problems(split, validation=validation)
    neighbours = str.maketrans(_MISREAD, programs.WORDS[1:14])
    return [row | {"demonstration": programs.translated(row["prompt"][:-1].translate(neighbours))} for row in rows]


def meta_gradient(validation: np.ndarray, imitation: np.ndarray, reinforcement: np.ndarray) -> float:
    """How a larger `mu` changes the reward after a step, from -1 to 1. Each argument is the flat gradient of a loss.

    The step is `-(reinforcement + mu (imitation - reinforcement))`, and the reward's gradient is `-validation`.
    """
    difference = imitation - reinforcement
    norms = np.linalg.norm(validation) * np.linalg.norm(difference)
    return float(validation @ difference / norms) if norms else 0.0


@rljax.marks.adds(mus=1)
def with_demonstrations(
    rollout: Rollout, tasks: Sequence[Task], next_tasks: Callable[[int], list[Task]], *, count: int = 32
) -> Rollouts:
    further = next_tasks(count)
    batch = Rollouts.join([rollout(tasks), rollout.written(further, [task.row["demonstration"] for task in further])])
    return batch.adding(mus=np.full(len(batch.tokens), FIRST_MU, np.float32))


def one_mu(mus: jax.Array) -> jax.Array:
    """A batch has only arrays with an entry for each prompt."""
    return mus[0]


def controlled(
    policy: Trainee,
    batch: Rollouts,
    memory: dict[str, float],
    step: int,
    *,
    meta_rate: float = 0.2,
    entropy_rate: float = 0.01,
    every: int = 2,
) -> Metrics:
    """Moves `mu`, and updates the policy with it."""
    entropy = float(batch.extras["sampler_entropy"][batch.mask].mean())
    target = memory.setdefault("target_entropy", entropy)
    mu = memory.get("mu", FIRST_MU) + entropy_rate * (target - entropy)
    if step % every == 0:
        mu += meta_rate * meta_gradient(*_gradients(policy, batch, step))
    memory["mu"] = float(np.clip(mu, *MU_RANGE))
    return policy.update(batch.adding(mus=np.full(len(batch.tokens), memory["mu"], np.float32)))


def _gradients(policy: Trainee, batch: Rollouts, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those of RL on the odd groups, of imitation, and of RL on the even groups."""
    arrays = policy.trainer.prepare(policy.state, batch, step, jax.random.key(0))
    odd = np.arange(len(batch.tokens)) % 2 == 1

    def gradient(mu: float, prompts: np.ndarray) -> np.ndarray:
        chosen = arrays | {"mu": np.asarray(mu, np.float32), "mask": arrays["mask"] & prompts[:, None, None]}
        tree, _ = policy.trainer.gradient(policy.state, batch, chosen)
        return np.concatenate([np.ravel(leaf) for leaf in jax.device_get(jax.tree.leaves(tree))])

    return gradient(0, odd), gradient(1, np.ones_like(odd)), gradient(0, ~odd)


def amft() -> ConfigDict:
    return recipes.online(
        collect=with_demonstrations,
        derive=dict(advantages=advantages.group_relative, mask=advantages.include_given, mu=one_mu),
        losses=dict(
            policy=rljax.term(losses.ppo_clip, weights=losses.chord_policy_weights, rowwise=True),
            imitation=rljax.term(losses.negative_log_likelihood, weights=losses.chord_imitation_weights, rowwise=True),
        ),
        schedule=controlled,
    )


def _arm(name: str, learns_mu: bool) -> Arm:
    arm = programs.arm("grpo", programs.STEADY | {"steps": 4 * programs.STEPS}, name=name)
    assert arm.config
    arm.config.data.source = rljax.bind(problems)
    arm.config.recipe = amft()
    if not learns_mu:
        arm.config.recipe.schedule = recipes.grpo().schedule
    return arm


CLAIM = Claim(
    paper="AMFT",
    statement=(
        "Learning the weight of an imitation loss during RL, by its gradient on the reward, beats keeping the weight "
        "fixed."
    ),
    task="`programs`, with an expert that knows the hard words but is always wrong on a quarter of all words.",
    arms=[_arm("learned weight", True), _arm("fixed weight", False)],
    figure="Held-out problems solved",
    rule=Beats(0.05),
    versions=2,
    shows=["train/derived/mu"],
    note=(
        "This is the paper's ablation of its controller. Both weights start at 0.5, and no other fixed weight was "
        "tried. The paper's comparison with SFT followed by RL is not run. The paper is reported to have been "
        "withdrawn. With half the steps, the claim does not hold: the learned weight leads on only one of seeds 0 to 2."
    ),
)
