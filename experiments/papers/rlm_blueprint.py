"""Reasoning Language Models: A Blueprint, arXiv:2501.11223. docs/search.md maps its parts to rljax's."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

import rljax
from rljax import sampling
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.evaluation.first_error import error_of_steps
from rljax.experiments.papers.tasks import sums
from rljax.learners import Rollout, Steps, Task
from rljax.sampling.search.tree import grown
from rljax.types import STEP_FIELDS, Metrics, Rollouts

SOLUTIONS = 4  # of a tree that are trained on


@rljax.marks.single_turn
@rljax.marks.adds(**STEP_FIELDS)
def with_backed_up_values(rollout: Rollout, tasks: Sequence[Task], labelled: Callable[..., Rollouts]) -> Rollouts:
    """Grows trees whose new nodes are valued by simulations, and labels each step with the value that it ends with."""
    steps = Steps(rollout, tasks)

    def simulated(solutions: Sequence[sampling.Solution]) -> np.ndarray:
        return np.nan_to_num(steps.outcomes(solutions, 2)[1]).mean(-1)

    roots, _ = grown(steps.generate, simulated, steps.starts, budget=4, width=2, exploration=0.7)
    texts = []
    labels = []
    for root in roots:
        values = {node.solution: node.value for node in root.walk()}
        leaves = [node.solution for node in root.walk() if not node.children][:SOLUTIONS]
        texts.append([steps.texts(leaf) for leaf in leaves])
        labels.append([[values.pop(leaf.first(k + 1), None) for k in range(len(leaf.ends))] for leaf in leaves])
    return labelled(tasks, texts, labels)


def solved(trial: Trial, search: sums.Search, verifier: str) -> Metrics:
    rows = sums.some_problems(trial, "test", even=True)
    return {"solved": sums.solved(rows, [search], trial.paths["init_from"], verifier, trial.seed).mean()}


def by_mcts(trial: Trial) -> Metrics:
    return solved(trial, functools.partial(sampling.mcts, budget=8, width=4), str(trial.folder))


def by_single_samples(trial: Trial) -> Metrics:
    rows = sums.some_problems(trial, "test", even=True)
    generate = sums.brancher(rows, trial.paths["init_from"], trial.seed)
    groups = generate([sampling.Solution(task) for task in range(len(rows))], 1, True)
    answers = ["\n".join(generate.texts(solution)) for (solution,) in groups]
    return {"solved": float(np.mean(sums.right_answer(answers, [row["terms"] for row in rows])))}


VALUES = rljax.recipes.verifying(
    rljax.recipes.stepwise_term(rljax.losses.step_squared_error),
    summary="last",
    collect=with_backed_up_values,
    report=error_of_steps,
)
SETTINGS = {"rollout.prompts": 16, "optimizer.schedule": "linear", "optimizer.learning_rate": 3e-3, "eval.tasks": 16}
USES = {"init_from": sums.EVEN_START}

CLAIM = Claim(
    paper="RLM blueprint (x1)",
    statement=(
        "Combining an SFT policy, a value model trained on search trees, and MCTS solves more than single samples from "
        "that policy."
    ),
    task="Sums of five even digits, one step a line, from a policy that gets about a fifth of them right.",
    arms=[
        Arm("MCTS", sums.config("math_shepherd", sums.EVEN | sums.REUSING | SETTINGS, VALUES), USES, measure=by_mcts),
        Arm("Single samples", uses=USES, measure=by_single_samples),
    ],
    figure="Held-out accuracy",
    metric="solved",
    rule=Beats(0.1),
    note=(
        "This is the first of the paper's two training phases, with rljax's MCTS and no discount. The search samples "
        "several times as many tokens as the baseline. The second phase, which trains both models on new trees, is not "
        "reproduced. Nor is the paper's domain, mathematics with a large model."
    ),
)
