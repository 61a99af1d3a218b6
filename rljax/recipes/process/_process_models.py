"""Process reward models, which score a solution after each of its steps, and a value for each token."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.collection.reader import Loaded
from rljax.config import bind, use
from rljax.errors import require, unknown
from rljax.evaluation.first_error import first_error, squared_error
from rljax.evaluation.scores import pass_at_k
from rljax.learners import Rollout, Steps, Task, term
from rljax.learners.sources import LabelledSamples, WrittenSteps, as_written
from rljax.learners.text import START
from rljax.losses.preference import log_ratios
from rljax.marks import adds, reads_correct, single_turn
from rljax.policies import making
from rljax.policies.decoder import SCRATCH
from rljax.recipes._offline import run_of
from rljax.recipes._online import bound, online, with_settings
from rljax.types import STEP_FIELDS, Rollouts

Labelled = Callable[..., Rollouts]


def verifying(
    loss: ConfigDict, *, summary: str, collect: Any = None, report: Any = first_error, scorer: bool = True, **more: Any
) -> ConfigDict:
    """A recipe for a model that scores solutions as they go. docs/search.md has the details.

    Args:
      loss: a term.
      summary: how a solution's score comes from its steps': "min", "product" or "last". Empty if it scores tokens.
      collect: labels the solver's samples. Without one, the model learns from rows of the kind "steps".
      report: host code that makes an evaluation's metrics from the held-out `scores` [N, T] and other arrays.
      scorer: false for a language model, whose scores are its log-ratio to the reference.
      **more: as for `online`.
    """
    more = dict(derive={}, models=dict(solver=starting_model)) | more
    recipe = online(losses=dict(steps=loss), collect=collect or as_written, **more)
    own = dict(scorer=scorer, summary=summary, report=bound(report))
    if collect:
        return with_settings(recipe, source=bind(LabelledSamples), **own)
    return with_settings(recipe, source=bind(WrittenSteps), kind="steps", arrange=None, **own)


def starting_model(config: ConfigDict, *, path: str = "") -> Any:
    """The model at `path`, or else the one that the run starts from."""
    start = config.init_from or (config.needs[START].path if START in config.needs else "")
    if start:
        return start
    if not config.model.make and config.model.name != SCRATCH:
        return config.model.name
    policy = making.of_config(config.model, seed=config.seed).policy
    return lambda mesh: Loaded(policy.holding(*policy.init(mesh, config.seed)), policy.tokenizer)


def on_steps(loss: Callable[..., Array]) -> ConfigDict:
    """A term in which every labelled step counts the same."""
    return term(loss, weights=labelled_mean, rowwise=True)


def labelled_mean(mask: Array, has_label: Array) -> Array:
    return losses.token_mean(mask & has_label)


def cross_entropy(scores: Array, step_labels: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(scores, step_labels)


def prm() -> ConfigDict:
    """Each step's label, read at the end of its separator. One logit stands for the difference of the paper's two."""
    return verifying(on_steps(cross_entropy), summary="min")


def implicit_prm() -> ConfigDict:
    """A language model learns a solution's outcome from its log-ratio to the reference, which then scores any prefix.

    A solution is written as for `prm`: it ends on a separator, where the paper's ends on a stop token.
    """
    loss = term(outcome_cross_entropy, weights=losses.sequence_mean, rowwise=True)
    return verifying(loss, summary="last", scorer=False)


def outcome_cross_entropy(
    logprobs: Array, ref_logprobs: Array, mask: Array, correct: Array, *, beta: float = 0.05
) -> Array:
    return optax.sigmoid_binary_cross_entropy(beta * log_ratios(logprobs, ref_logprobs, mask), 1.0 * correct)


def math_shepherd() -> ConfigDict:
    """`prm` on the solver's samples. A step is good if one of the `completions` that go on from it is correct.

    The paper labels one data set first. Here each step labels new samples, from a solver that never changes.
    """
    return verifying(on_steps(cross_entropy), summary="min", collect=by_completions)


@single_turn
@adds(**STEP_FIELDS)
@reads_correct
def by_completions(
    rollout: Rollout,
    tasks: Sequence[Task],
    labelled: Labelled,
    *,
    completions: int = 8,
    best_of: int = 0,
    merged: bool = False,
) -> Rollouts:
    """A label is the chance that the `best_of` so many completions is correct: 0 for all, and 1 for a soft label.

    `merged` adds HRM's examples (Wang et al. 2025, arXiv:2503.13551), in which a step is joined to the one before.
    """
    require(0 <= best_of <= completions, f"best_of must be from 0 to the {completions} completions, not {best_of}.")
    steps = Steps(rollout, tasks)
    solutions = steps.of(rollout(tasks))
    texts, labels = ([list[Any]() for _ in tasks] for _ in range(2))
    for solution, outcomes in zip(solutions, steps.outcomes_by_step(solutions, completions), strict=True):
        own = steps.texts(solution), [_chance(correct, best_of) for correct in outcomes[:, 1]]
        for example in [own, *(with_steps_merged(*own) if merged else ())]:
            texts[solution.task].append(example[0])
            labels[solution.task].append(example[1])
    return labelled(tasks, texts, labels)


def _chance(correct: np.ndarray, best_of: int) -> float | None:
    scored = int((~np.isnan(correct)).sum())
    return pass_at_k(scored, int(np.nansum(correct)), min(best_of or scored, scored)) if scored else None


def with_steps_merged(steps: list[str], labels: list[Any]) -> list[tuple[list[str], list[Any]]]:
    """For each step but the first, the solution up to it, with the last two steps as one that has the later's label."""
    return [
        ([*steps[: k - 1], f"{steps[k - 1]} {steps[k]}"], [*[None] * (k - 1), labels[k]]) for k in range(1, len(steps))
    ]


def vas() -> ConfigDict:
    """The value after each token of the solver's samples, fitted to TD(lambda) returns, for `value_augmented`."""
    returns = bind(advantages.gae, values=use("scores"), lam=0.95)
    stages = {"token_rewards": advantages.token_rewards, "errors,returns": returns}
    loss = term(value_error, rowwise=True)
    return verifying(loss, summary="", collect=of_the_solver, report=error_of_values, derive=stages)


@single_turn
def of_the_solver(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    return rollout(tasks)


def value_error(scores: Array, returns: Array) -> Array:
    return 0.5 * jnp.square(scores - returns)


def error_of_values(scores: np.ndarray, rewards: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    return squared_error(scores, rewards[:, None], mask)


def trained_verifier(
    config: ConfigDict,
    *,
    path: str = "",
    method: str = "math_shepherd",
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
) -> ConfigDict:
    """For `config.needs`: the process reward model at `path`, or else `method`'s on the same data. 0 inherits."""
    recipes = {fn.__name__: fn for fn in (prm, math_shepherd, implicit_prm)}
    if method not in recipes:
        raise unknown("method of a verifier", method, recipes)
    return verifier_run(config, recipes[method](), steps, learning_rate, prompts)


def verifier_run(config: ConfigDict, recipe: ConfigDict, steps: int, learning_rate: float, prompts: int) -> ConfigDict:
    """As `run_of`, but from the model that the run starts from, and with its rewards and its way of sampling."""
    run = run_of(config, recipe, steps, learning_rate, prompts)
    run.needs = {name: node for name, node in config.needs.items() if name != "verifier"}
    if recipe.kind == "prompts":
        run.rollout.temperature = config.rollout.temperature
        run.eval.reward = config.eval.reward
    return run
