"""Methods that train the policy on what sampling or a tree search has found."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.collection import assembly
from rljax.collection.solution_steps import as_samples
from rljax.errors import require
from rljax.evaluation.first_error import error_of_steps
from rljax.learners import Reader, Rollout, Steps, Task, term
from rljax.losses.preference import lead, log_ratios, logistic
from rljax.marks import adds, reads_correct, single_turn
from rljax.models.packed import bucket
from rljax.recipes._arrays import first_best
from rljax.recipes._offline import negative_logprob, on_pairs
from rljax.recipes._online import like_grpo, online
from rljax.recipes.process._process_models import Labelled, on_steps, starting_model, verifier_run, verifying
from rljax.sampling import Solution
from rljax.sampling.search.tree import Node, grown
from rljax.training.objective import STEPS
from rljax.types import Rollouts


def expert_iteration() -> ConfigDict:
    """Imitates each group's best response, as RAFT does. Unlike it, it skips a group of equally wrong responses."""
    return online(derive=dict(valid=best_of_group), losses=dict(policy=term(negative_logprob, rowwise=True)))


def best_of_group(rewards: Array, correct: Array, valid: Array) -> Array:
    worst = rewards.min(-1, keepdims=True, where=valid, initial=jnp.inf)
    return first_best(rewards, valid) & (correct | (rewards > worst))


def rest_grpo() -> ConfigDict:
    """GRPO on the prompts whose rewards vary, and on those followed by the first steps of a good response.

    The paper filters and extends its prompts once an iteration, and then samples them again. Here each step does so,
    and the group that it filters by is trained on. Its two small rewards for ending a program are left out.
    """
    return like_grpo(collect=with_good_starts, derive=dict(valid=varied, advantages=advantages.group_relative))


def varied(rewards: Array, valid: Array, *, least: float = 0.05) -> Array:
    return valid & (rewards.std(-1, keepdims=True, where=valid) >= least)


@single_turn
def with_good_starts(
    rollout: Rollout,
    tasks: Sequence[Task],
    rng: np.random.Generator,
    recipe: ConfigDict,
    *,
    good: float = 0.9,
    share: float = 0.5,
    decay: float = 0.95,
) -> Rollouts:
    """A response of n steps gives `share * n` prefixes. Each further step makes a prefix `decay` times as likely."""
    batch = rollout(tasks)
    starts = list[Solution]()
    solutions = Steps(rollout, tasks).of(batch)
    rewards = np.where(batch.valid, batch.rewards, -np.inf)
    kept = np.asarray(varied(batch.rewards, batch.valid, least=recipe.derive.valid.least)).any(-1)  # type: ignore[arg-type]
    for p in np.flatnonzero(kept & (rewards.max(-1) >= good)):
        best = solutions[p * rollout.group_size + rewards[p].argmax()]
        if (steps := len(best.ends)) > 1:  # something must be left to write
            chances = decay ** np.arange(steps - 1)
            starts += map(best.first, 1 + rng.choice(steps - 1, math.ceil(share * steps), p=chances / chances.sum()))
    if not starts:
        return batch
    more = rollout([tasks[x.task] for x in starts], prefix=[x.tokens for x in starts])
    return Rollouts.join([batch, more]).padded(bucket(len(tasks) + len(starts)))


def rest_mcts() -> ConfigDict:
    """Imitates the correct solutions in trees that a value model has guided. That model learns from trees too.

    The paper trains both on the same trees in each iteration, from a value model that it has pretrained. Here they take
    turns: the value model's run comes first, and guides its own trees. docs/search.md says how to iterate.
    """
    imitation = term(negative_logprob, weights=correct_mean, rowwise=True)
    return online(collect=from_trees, derive={}, losses=dict(policy=imitation), models=dict(verifier=tree_values))


def correct_mean(mask: Array, correct: Array) -> Array:
    return losses.token_mean(mask & correct[..., None])


def _guided_trees(steps: Steps, verifier: Reader, budget: int, width: int, exploration: float) -> list[Node]:
    def score(solutions: Sequence[Solution]) -> list[float]:
        return [scores[-1] for scores in steps.scores(verifier, solutions)]

    return grown(steps.generate, score, steps.starts, budget, width, exploration)[0]


def _verdicts(steps: Steps, roots: Sequence[Node]) -> dict[Solution, bool]:
    """Whether each whole solution is correct, for those that could be scored."""
    leaves = [node.solution for root in roots for node in root.walk() if node.solution.done]
    return {x: bool(y) for x, (y,) in zip(leaves, steps.outcomes(leaves, 1)[1], strict=True) if not np.isnan(y)}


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
    """A group has different leaves of one tree, the correct ones first."""
    steps = Steps(rollout, tasks)
    size = rollout.group_size
    roots = _guided_trees(steps, verifier, budget, width, exploration)
    correct = _verdicts(steps, roots)
    leaves = [[node.solution for node in root.walk() if node.solution.done] for root in roots]
    batch = steps.batch([(sorted(own, key=lambda x: not correct.get(x)) * size)[:size] for own in leaves])
    real = np.arange(size) < [[len(own)] for own in leaves]
    return batch.replace(valid=batch.valid & real, mask=batch.mask & real[..., None])


def tree_values(
    config: ConfigDict, *, path: str = "", start: str = "", steps: int = 0, learning_rate: float = 0.0, prompts: int = 0
) -> ConfigDict:
    """The value model at `path`, or else one that is trained now: from the workdir `start`, if that is given."""
    recipe = verifying(on_steps(target_error), summary="last", collect=with_tree_values, report=error_of_steps)
    recipe.collect.update({key: x for key, x in config.recipe.collect.items() if key != "fn"})
    run = verifier_run(config, recipe, steps, learning_rate, prompts)
    if start:
        solver = starting_model(config)
        require(isinstance(solver, str), "To go on from an earlier value model, name its policy with init_from.")
        run.recipe.models.solver.path = solver
        run.init_from = start
    return run


def target_error(scores: Array, step_labels: Array) -> Array:
    return jnp.square(jax.nn.sigmoid(scores) - step_labels)


@single_turn
@adds(**STEPS)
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
    """A row for each leaf. A step that several share is labelled in the first."""
    steps = Steps(rollout, tasks)
    texts = list[Any]()
    labels = list[Any]()
    roots = _guided_trees(steps, verifier, budget, width, exploration)
    correct = _verdicts(steps, roots)
    for root in roots:
        targets = value_targets(root, correct)
        leaves = [node.solution for node in root.walk() if node.solution.done]
        leaves = [x for x in leaves if x in targets] or leaves[:1]
        texts.append(list(map(steps.texts, leaves)))
        labels.append([[targets.pop(x.first(k + 1), None) for k in range(len(x.ends))] for x in leaves])
    return labelled(tasks, texts, labels)


def value_targets(root: Node, correct: Mapping[Solution, bool]) -> dict[Solution, float]:
    """A step towards a correct leaf gains an equal share of what is left to 1. A step away loses as much."""

    def distance(node: Node) -> float:  # counting the node itself
        return 1 if correct.get(node.solution) else 1 + min(map(distance, node.children), default=math.inf)

    def judged(node: Node) -> bool:
        return any(x.solution.finished and x.solution in correct for x in node.walk())

    def below(parent: Node, value: float, inherited: float) -> Iterator[tuple[Solution, float]]:
        for child in filter(judged, parent.children):
            own = distance(child)
            target = value + (1 - value) / own if own < math.inf else max(value - (1 - value) / inherited, 0.0)
            yield child.solution, target
            yield from below(child, target, own if own < math.inf else inherited)

    return dict(below(root, 0.0, distance(root))) if distance(root) < math.inf else {}


def step_apo() -> ConfigDict:
    """DPO on sibling steps of a search tree, with the difference of their values as the margin.

    A new node's value is the mean outcome of a few completions, where the paper has a value model. All steps but the
    last stand for its plan steps. Each step of training grows new trees, and each parent counts the same.
    """
    return online(collect=sibling_steps, derive={}, losses=dict(policy=on_pairs(advantage_margin)))


def advantage_margin(
    logprobs: Array, ref_logprobs: Array, mask: Array, step_values: Array, *, beta: float = 0.3
) -> Array:
    return logistic(beta * lead(log_ratios(logprobs, ref_logprobs, mask)) - lead(step_values))


@single_turn
@adds(beats=3, step_values=2)
@reads_correct
def sibling_steps(
    rollout: Rollout,
    tasks: Sequence[Task],
    *,
    budget: int = 8,
    width: int = 4,
    exploration: float = 0.7,
    completions: int = 4,
    final_scale: float = 0.3,
) -> Rollouts:
    """A group is a node's children. Their prompt is the task's, and then the steps that they share."""
    steps = Steps(rollout, tasks)

    def chances(solutions: Sequence[Solution]) -> Any:
        correct = np.ma.masked_invalid(steps.outcomes(solutions, completions)[1])
        return correct.mean(-1).filled(0.5)  # which is in no pair

    roots = grown(steps.generate, chances, steps.starts, budget, width, exploration)[0]
    parents = [node for root in roots for node in root.walk() if sibling_pairs(node.children, width).any()] or roots[:1]
    children = [(parent.children * width)[:width] for parent in parents]
    values = np.array([[child.value for child in group] for group in children], np.float32)
    done = np.array([[child.solution.done for child in group] for group in children])
    real = np.arange(width) < [[len(parent.children)] for parent in parents]
    shared = [parent.solution for parent in parents]
    prompts = [dataclasses.replace(tasks[x.task], tokens=[*tasks[x.task].tokens, *x.tokens]) for x in shared]
    groups = [[child.solution for child in group] for group in children]
    samples = as_samples(groups, rollout.sampler.max_new_tokens, [len(x.tokens) for x in shared])
    samples = dataclasses.replace(samples, lengths=samples.lengths * real, finished=samples.finished | ~done)
    unscored = dict.fromkeys(rollout.scorer.stages, np.full(values.shape, np.nan, np.float32))
    batch = assembly.assemble(prompts, samples, unscored, values, values >= 1, real, [0] * len(parents))
    beats = np.stack([sibling_pairs(parent.children, width) for parent in parents])
    step_values = (2 * values - 1) * np.where(done, np.float32(final_scale), np.float32(1))
    return batch.adding(beats=beats, step_values=step_values).padded(bucket(len(parents)))


def sibling_pairs(children: Sequence[Node], width: int) -> np.ndarray:
    """[width, width]: a step that is likely to succeed beats one that is likely to fail. Last steps make one pair."""
    beats = np.zeros((width, width), bool)
    inner = [i for i, child in enumerate(children) if not child.solution.done]
    last = sorted((i for i, child in enumerate(children) if child.solution.finished), key=lambda i: children[i].value)
    for i, j in [*itertools.product(inner, inner), *zip(last[-1:], last[:1], strict=True)]:
        beats[i, j] = children[i].value > 0.5 > children[j].value
    return beats
