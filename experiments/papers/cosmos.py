"""COS(M+O)S: Curiosity and RL-Enhanced MCTS for Exploring Story Space via Language Models, arXiv:2501.17104.

A story is a hero, an opening event, and five more events. After each event, a small grammar has one cliche and two
twists, and any other event makes no sense. The policy starts as an imitation of that grammar.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax import sampling
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.collection import assembly
from rljax.collection.solution_steps import as_samples
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.learners import Rollout, Steps, Task
from rljax.sampling.search.tree import Node, grown
from rljax.types import Metrics, Rollouts

HEROES = tuple(f"Hero{number}" for number in range(24))
EVENTS = (" sails", " hides", " fights", " flees", " loves", " lies", " digs", " wins", " falls", " wakes")
LENGTH = 5
SEQUELS = {event: random.Random(event).sample(EVENTS, 3) for event in EVENTS}  # the cliche, and then the twists
CHANCES = (0.7, 0.08, 0.08)
BUDGET = 8
WIDTH = 3
ONE_EVENT = sampling.Boundaries(length=1)


def chance(before: str, event: str) -> float:
    """The grammar's probability of an event."""
    if event in SEQUELS[before]:
        return CHANCES[SEQUELS[before].index(event)]
    return (1 - sum(CHANCES)) / (len(EVENTS) - len(CHANCES))


def value(opening: str, events: Sequence[str]) -> float:
    """A story's mean over its events of a curiosity that peaks at 4 bits of surprisal, and is 0 if it is incoherent."""
    total = 0.0
    for before, event in itertools.pairwise([opening, *events]):
        if event in SEQUELS.get(before, ()):
            total += math.exp(-((-math.log2(chance(before, event)) - 4) ** 2) / (2 * 2**2))
    return total / len(events)


def story_value(completions: list[str], opening: list[str], **_: Any) -> list[float]:
    stories = [[f" {word}" for word in text.split()] for text in completions]
    return [value(first, (story + [""] * LENGTH)[:LENGTH]) for first, story in zip(opening, stories, strict=True)]


def premises(split: str, kind: str = "prompts", *, validation: bool = False) -> list[Row]:
    """Each of the split's heroes with each opening. For SFT, each has ten of the grammar's stories."""
    pairs = [pair for pair in itertools.product(HEROES, EVENTS) if small.belongs(pair, split, validation)]
    rows = [{"prompt": hero + opening, "opening": opening} for hero, opening in pairs]
    if kind == "prompts":
        return rows
    rng = random.Random(split)
    told = []
    for row in rows * 10:
        events = [row["opening"]]
        while len(events) <= LENGTH:
            events += rng.choices(EVENTS, [chance(events[-1], event) for event in EVENTS])
        told.append(row | {"solution": "".join(events[1:])})
    return told


def values_of(solutions: Sequence[sampling.Solution], brancher: sampling.Brancher, rows: Sequence[Row]) -> list[float]:
    """The value of each story so far. One that has ended too soon earns nothing for the missing events."""
    stories = [brancher.texts(x) + [""] * (LENGTH - len(x.ends)) * x.done for x in solutions]
    return [value(rows[x.task]["opening"], story) for x, story in zip(solutions, stories, strict=True)]


@rljax.marks.single_turn
def best_and_worst_sequels(rollout: Rollout, tasks: Sequence[Task], *, gap: float = 0.02, pairs: int = 64) -> Rollouts:
    """Grows a tree for each premise, and pairs each node's best child with its worst. The widest gaps are kept."""
    steps = Steps(rollout, tasks, ONE_EVENT)
    rows = [task.row for task in tasks]
    roots, _ = grown(steps.generate, lambda x: values_of(x, steps.brancher, rows), steps.starts, BUDGET, WIDTH, 0.7)

    def ends(parent: Node) -> list[Node]:
        ranked = sorted(parent.children, key=lambda child: -child.value)
        return [ranked[0], ranked[-1]]

    def spread(parent: Node) -> float:
        return float(np.ptp([child.value for child in parent.children]))

    parents = sorted((node for root in roots for node in root.walk() if node.children), key=spread, reverse=True)
    parents = parents[:pairs]
    prefixes = [parent.solution for parent in parents]
    prompts = [dataclasses.replace(tasks[x.task], tokens=[*tasks[x.task].tokens, *x.tokens]) for x in prefixes]
    groups = [[child.solution for child in ends(parent)] for parent in parents]
    samples = as_samples(groups, LENGTH, [len(prefix.tokens) for prefix in prefixes])
    values = np.array([[child.value for child in ends(parent)] for parent in parents], np.float32)
    valid = np.array([[spread(parent) > gap] * 2 for parent in parents])
    batch = assembly.assemble(
        prompts, samples, rewards=values, correct=values >= 1, valid=valid, unscored_by=rollout.scorer.stages
    )
    return batch.padded(pairs)


def config(method: str, settings: small.Settings) -> ConfigDict:
    shared = {"model.alphabet": ".", "model.words": (*HEROES, *EVENTS), "rollout.max_new_tokens": LENGTH}
    return rljax.text_config(method, source=premises, rewards=story_value, settings=small.SMALL | shared | settings)


def stories(trial: Trial, policy: str) -> Metrics:
    """The mean value of held-out stories that MCTS finds, and of single samples."""
    rows = premises("test", validation=trial.searching) * (1 if trial.smoke else 4)
    model, tokenizer = rljax.runtime.load_model(policy)
    prompts = tokenizer([row["prompt"] for row in rows])["input_ids"]
    sampler = sampling.Sampler(LENGTH, tokenizer=tokenizer)
    generate = sampling.Brancher(sampler, model, prompts, jax.random.key(trial.seed), ONE_EVENT)
    starts = [sampling.Solution(task) for task in range(len(rows))]

    def score(solutions: Sequence[sampling.Solution]) -> list[float]:
        return values_of(solutions, generate, rows)

    found = sampling.mcts(generate, score, starts, budget=BUDGET, width=WIDTH, enough=math.inf)
    single = [group[0] for group in generate(starts, 1, True)]
    return {"value": float(np.mean(score([each.best for each in found]))), "single": float(np.mean(score(single)))}


def after_training(trial: Trial) -> Metrics:
    return stories(trial, str(trial.folder))


def search_alone(trial: Trial) -> Metrics:
    return stories(trial, trial.paths["policy"])


def single_pass(trial: Trial) -> Metrics:
    return {"value": search_alone(trial)["single"]}


IMITATION = {"steps": 200, "rollout.prompts": 32, "optimizer.learning_rate": 1e-2, "optimizer.schedule": "linear"}
START = Arm("story teller", config("sft", IMITATION))
TRAINED = config("grpo", {"steps": 8, "rollout.prompts": 16, "optimizer.learning_rate": 3e-3})
TRAINED.recipe = rljax.recipes.online(
    collect=best_and_worst_sequels, derive={}, losses=rljax.recipes.orpo().losses, epochs=4
)

CLAIM = Claim(
    paper="COS(M+O)S",
    statement=(
        "MCTS over a story's events, with a value that favours moderate surprise, finds better plots than single "
        "samples. It finds better ones still after ORPO has trained the policy on the best and worst branches."
    ),
    task="Stories of five events from a small grammar, whose likeliest events are cliches.",
    arms=[
        Arm("MCTS and ORPO", TRAINED, uses={"init_from": START}, measure=after_training),
        Arm("MCTS", uses={"policy": START}, measure=search_alone),
        Arm("Single samples", uses={"policy": START}, measure=single_pass),
    ],
    figure="The mean value of held-out stories",
    metric="value",
    rule=Beats(0.05),
    shows=["single"],
    note=(
        "A script computes the value from the grammar, whereas the paper fits a model, and that same value is the "
        "metric. So this tests only the training loop. Plot quality as people judge it, which is the paper's subject, "
        "is not reproduced."
    ),
)
