"""Process reward models, which score a solution after each of its steps, and VAS, which learns a value per token."""

from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, use
from rljax.errors import require, unknown
from rljax.evaluation.first_error import squared_error
from rljax.evaluation.scores import pass_at_k
from rljax.learners import Rollout, Steps, Task, term
from rljax.marks import adds, reads_correct, single_turn
from rljax.recipes.process._verifying import stepwise_term, verifier_run, verifying
from rljax.types import STEP_FIELDS, Rollouts

Label = float | None  # the chance that a step is good; None if it is not known
Labelled = Callable[..., Rollouts]  # makes a batch of tasks, their solutions' steps, and those steps' labels


def prm() -> ConfigDict:
    """A process reward model that learns each step's written label, read at the end of the step's separator.

    One logit stands for the difference of the paper's two.
    """
    return verifying(stepwise_term(losses.step_cross_entropy), summary="min")


def implicit_prm() -> ConfigDict:
    """An implicit PRM: a language model whose log-ratio to the reference learns outcomes, and then scores any prefix.

    A solution's score is its least step reward, which is the least that any step adds to the log-ratio. A
    `recipe.summary` of "last" is the authors' outcome-only mode. A solution is written as for `prm`: it ends on a
    separator, where the paper's ends on a stop token.
    """
    loss = term(losses.implicit_prm, weights=losses.sequence_mean, rowwise=True)
    return verifying(loss, summary="least_gain", scorer=False)


def math_shepherd() -> ConfigDict:
    """Math-Shepherd: `prm` on the solver's samples. A step is good if one of the `completions` from it is correct.

    The paper labels one data set first. Here each step labels new samples, from a solver that never changes.
    """
    return verifying(stepwise_term(losses.step_cross_entropy), summary="min", collect=by_completions)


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
    """Samples solutions, and labels each step with the chance that at least one of `best_of` completions is correct.

    That chance is estimated from so many `completions`. A `best_of` of 0 means all of them, which gives hard labels,
    and 1 gives soft ones. `merged` adds HRM's examples (Wang et al. 2025, arXiv:2503.13551), in which a step is joined
    to the one before.
    """
    require(0 <= best_of <= completions, f"best_of must be from 0 to the {completions} completions, not {best_of}.")
    steps = Steps(rollout, tasks)
    solutions = steps.of(rollout(tasks))
    texts: list[list[list[str]]] = [[] for _ in tasks]
    labels: list[list[list[Label]]] = [[] for _ in tasks]
    for solution, outcomes in zip(solutions, steps.outcomes_by_step(solutions, completions), strict=True):
        step_texts = steps.texts(solution)
        step_labels = [_chance(correct, best_of) for correct in outcomes[:, 1]]
        examples = [(step_texts, step_labels)]
        if merged:
            examples += with_steps_merged(step_texts, step_labels)
        for example_texts, example_labels in examples:
            texts[solution.task].append(example_texts)
            labels[solution.task].append(example_labels)
    return labelled(tasks, texts, labels)


def _chance(correct: np.ndarray, best_of: int) -> Label:
    """The estimate of pass@`best_of` from some completions' verdicts, which are NaN where one could not be scored."""
    scored = int((~np.isnan(correct)).sum())
    if not scored:
        return None
    return pass_at_k(scored, int(np.nansum(correct)), min(best_of or scored, scored))


def with_steps_merged(steps: list[str], labels: list[Label]) -> list[tuple[list[str], list[Label]]]:
    """An example for each step but the first: the solution up to it, with that step joined to the one before.

    Only the joined step is labelled, and it has the later step's label.
    """
    examples = []
    for k in range(1, len(steps)):
        unlabelled: list[Label] = [None] * (k - 1)
        examples.append(([*steps[: k - 1], f"{steps[k - 1]} {steps[k]}"], [*unlabelled, labels[k]]))
    return examples


def vas() -> ConfigDict:
    """VAS: fits a value after each token of the solver's samples to TD(lambda) returns, for `value_augmented`."""
    stages = {
        "token_rewards": advantages.token_rewards,
        "errors,returns": bind(advantages.gae, values=use("scores"), lam=0.95),
    }
    loss = term(losses.value_error, rowwise=True)
    return verifying(loss, summary="", collect=of_the_solver, report=error_of_values, derive=stages)


@single_turn
def of_the_solver(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples a group for each task. In a `verifying` recipe, it is the solver that samples."""
    return rollout(tasks)


def error_of_values(scores: np.ndarray, rewards: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Reports the squared error of each held-out token's value [N, T] against its response's reward [N]."""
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
    """For `config.needs`: the process reward model at `path`, or else one that `method` first trains on the same data.

    If `steps`, `learning_rate` or `prompts` is 0, the verifier's run takes that value from the main run.
    """
    recipes = {fn.__name__: fn for fn in (prm, math_shepherd, implicit_prm)}
    if method not in recipes:
        raise unknown("method of a verifier", method, recipes)
    return verifier_run(config, recipes[method](), steps, learning_rate, prompts)
