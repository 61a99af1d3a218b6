"""ReST-MCTS*, in which a policy and a value model both learn from search trees."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax.errors import require
from rljax.evaluation.first_error import error_of_steps
from rljax.learners import Reader, Rollout, Steps, Task, term
from rljax.marks import adds, reads_correct, single_turn
from rljax.recipes._online import online
from rljax.recipes.process._process_models import Labelled
from rljax.recipes.process._verifying import starting_model, stepwise_term, verifier_run, verifying
from rljax.sampling import Solution
from rljax.sampling.search.tree import Node, grown
from rljax.types import STEP_FIELDS, Rollouts


def rest_mcts() -> ConfigDict:
    """ReST-MCTS*: imitates the correct solutions in trees that a value model has guided.

    The paper trains both models on the same trees in each iteration, from a value model that it has pretrained. Here
    they take turns: the value model's run comes first, and guides its own trees. docs/search.md says how to iterate.
    """
    imitation = term(losses.negative_log_likelihood, weights=losses.correct_token_mean, rowwise=True)
    return online(collect=from_trees, derive={}, losses=dict(policy=imitation), models=dict(verifier=tree_values))


@single_turn
@reads_correct
def from_trees(
    rollout: Rollout,
    tasks: Sequence[Task],
    verifier: Reader,
    *,
    budget: int = 16,
    width: int = 3,
    exploration: float = 0.7,
) -> Rollouts:
    """Grows a tree for each task. Its group is that tree's whole solutions, the correct ones first."""
    steps = Steps(rollout, tasks)
    roots = _guided_trees(steps, verifier, budget, width, exploration)
    correct = _verdicts(steps, roots)
    size = rollout.group_size
    groups = []
    counts = []
    for root in roots:
        leaves = sorted(_leaves(root), key=lambda leaf: not correct.get(leaf))
        groups.append((leaves * size)[:size])  # the repeats are only padding
        counts.append(len(leaves))
    batch = steps.batch(groups)
    distinct = np.arange(size) < np.array(counts)[:, None]
    return batch.replace(valid=batch.valid & distinct, mask=batch.mask & distinct[..., None])


def tree_values(
    config: ConfigDict, *, path: str = "", start: str = "", steps: int = 0, learning_rate: float = 0.0, prompts: int = 0
) -> ConfigDict:
    """The run that trains the value model, unless `path` names one. A size of 0 is that of the main run.

    With `start`, it goes on from the value model in that workdir.
    """
    loss = stepwise_term(losses.step_squared_error)
    recipe = verifying(loss, summary="last", collect=with_tree_values, report=error_of_steps)
    search_settings = {name: value for name, value in config.recipe.collect.items() if name != "fn"}
    recipe.collect.update(search_settings)
    run = verifier_run(config, recipe, steps, learning_rate, prompts)
    if start:
        solver = starting_model(config)
        require(
            isinstance(solver, str),
            "To continue training an earlier value model, set init_from to the policy that it was trained with.",
        )
        run.recipe.models.solver.path = solver
        run.init_from = start
    return run


@single_turn
@adds(**STEP_FIELDS)
@reads_correct
def with_tree_values(
    rollout: Rollout,
    tasks: Sequence[Task],
    verifier: Reader,
    labelled: Labelled,
    *,
    budget: int = 16,
    width: int = 3,
    exploration: float = 0.7,
) -> Rollouts:
    """Grows a tree for each task, and makes a row of each leaf, whose steps are labelled with their `value_targets`.

    A step that several leaves share is labelled only in the first.
    """
    steps = Steps(rollout, tasks)
    roots = _guided_trees(steps, verifier, budget, width, exploration)
    correct = _verdicts(steps, roots)
    texts = []
    labels = []
    for root in roots:
        targets = value_targets(root, correct)
        leaves = [leaf for leaf in _leaves(root) if leaf in targets]
        if not leaves:
            leaves = _leaves(root)[:1]  # a task needs a row, even one without labels
        texts.append([steps.texts(leaf) for leaf in leaves])
        labels.append([[targets.pop(leaf.first(k + 1), None) for k in range(len(leaf.ends))] for leaf in leaves])
    return labelled(tasks, texts, labels)


def value_targets(root: Node, correct: Mapping[Solution, bool]) -> dict[Solution, float]:
    """The paper's quality value of each prefix in a tree; none if no leaf is correct.

    A step towards a correct leaf gains an equal share of what is left to 1. A step away from all of them loses as much.
    """

    def distance(node: Node) -> float:
        """The steps to the nearest correct leaf, counting the node itself."""
        if correct.get(node.solution):
            return 1
        return 1 + min(map(distance, node.children), default=math.inf)

    def has_verdict(node: Node) -> bool:
        return any(below.solution.finished and below.solution in correct for below in node.walk())

    def targets_below(parent: Node, value: float, last_distance: float) -> Iterator[tuple[Solution, float]]:
        for child in filter(has_verdict, parent.children):
            steps_left = distance(child)
            if steps_left < math.inf:
                target = value + (1 - value) / steps_left
            else:
                steps_left = last_distance
                target = max(value - (1 - value) / steps_left, 0.0)
            yield child.solution, target
            yield from targets_below(child, target, steps_left)

    if distance(root) == math.inf:
        return {}
    return dict(targets_below(root, 0.0, distance(root)))


def _guided_trees(steps: Steps, verifier: Reader, budget: int, width: int, exploration: float) -> list[Node]:
    """The root of a search tree for each task, in which a node's value is the verifier's score of its last step."""

    def last_scores(solutions: Sequence[Solution]) -> list[float]:
        return [scores[-1] for scores in steps.scores(verifier, solutions)]

    return grown(steps.generate, last_scores, steps.starts, budget, width, exploration)[0]


def _leaves(root: Node) -> list[Solution]:
    return [node.solution for node in root.walk() if node.solution.done]


def _verdicts(steps: Steps, roots: Sequence[Node]) -> dict[Solution, bool]:
    """Whether each whole solution is correct, for those that could be scored."""
    leaves = [leaf for root in roots for leaf in _leaves(root)]
    verdicts = steps.outcomes(leaves, 1)[1]
    return {leaf: bool(verdict) for leaf, (verdict,) in zip(leaves, verdicts, strict=True) if not np.isnan(verdict)}
