"""`lookup` with a proposer, on 48 facts. Each relation is one to one, so it can also be searched backwards.

Told "Ask for 12.", a proposer searches " boss is 12.", hears " 7.", and may go on from there. It ends with a question
such as "Who is the boss of 7." The start imitates a careless solver, and a proposer that mostly stops after one search.
"""

import dataclasses
import itertools
import random
import re
from typing import NamedTuple

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments.papers.tasks import lookup, small

ASK = "Ask for"
RELATIONS = lookup.RELATIONS[:3]
BACKWARDS = {relation: relation.replace(" of", " is") for relation in RELATIONS}
PEOPLE = lookup.PEOPLE[:16]
_MOST_HOPS = 3


def _facts() -> dict[str, str]:
    facts = {}
    for relation in RELATIONS:
        for person, found in zip(PEOPLE, random.Random(relation).sample(PEOPLE, len(PEOPLE)), strict=True):
            facts[relation + person] = found
            facts[BACKWARDS[relation] + found] = person
    return facts


FACTS = _facts()


class State(NamedTuple):
    answer: str
    proposing: bool
    person: str  # the last that was found
    relations: tuple[str, ...]  # those that a solver has still to follow, or that a proposer has followed


def parsed(question: str) -> tuple[tuple[str, ...], str]:
    """The relations in the order in which they are followed, and the person to start from; or none, and ""."""
    found = re.fullmatch(rf"{lookup.QUESTION}((?:{'|'.join(RELATIONS)})+)( \d+\.)", question)
    if not found:
        return (), ""
    return tuple(reversed(re.findall(r" \w+ of", found[1]))), found[2]


def answer_to(question: str) -> str:
    relations, person = parsed(question)
    for relation in relations:
        person = FACTS[relation + person]
    return person.strip()


def has_that_answer(question: str, documents: list[str], answer: str) -> bool:
    """Stands in for reading the documents, which a model of this size cannot do."""
    return answer_to(question) == answer


@dataclasses.dataclass(frozen=True)
class Chains:
    """The environment of both roles."""

    words = (lookup.QUESTION, lookup.ANSWER, lookup.NOTHING, ASK, *RELATIONS, *BACKWARDS.values(), *PEOPLE)

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        answer = f" {task['answer']}"
        if task["prompt"].startswith(ASK):
            return State(answer, True, answer, ()), ""
        relations, person = parsed(task["prompt"])
        return State(answer, False, person, relations), ""

    def step(self, state: State, action: str) -> Step:
        reply = action.strip()
        if reply.startswith((lookup.ANSWER, lookup.QUESTION)):
            right = not state.proposing and reply == lookup.ANSWER + state.answer
            return Step(state, "", float(right), done=True, solved=right)
        found = FACTS.get(f" {reply}")
        if not found:
            return Step(state, lookup.NOTHING, legal=False, solved=False)
        relations = (*state.relations, f" {reply.split()[0]} of") if state.proposing else state.relations[1:]
        return Step(state._replace(person=found, relations=relations), found, solved=False)

    def last_reward(self, state: State) -> float:
        return 0.0

    def demonstrate(self, state: State, rng: random.Random) -> str:
        if state.proposing:
            goes_on = not state.relations or (len(state.relations) < _MOST_HOPS and rng.random() < 0.3)
            if goes_on:
                return BACKWARDS[rng.choice(RELATIONS)] + state.person
            return lookup.QUESTION + "".join(state.relations) + state.person
        move = state.relations[0] if state.relations else lookup.ANSWER
        if rng.random() < 0.4:
            move = rng.choice((*RELATIONS, lookup.ANSWER))
        return move + state.person


def questions(split: str, kind: str, env: Chains, max_turns: int, *, validation: bool = False) -> list[Row]:
    """Questions of three hops are held out. Self-play reads only the others' answers. Cloning plays both roles."""
    by_hops = []
    for hops in range(1, _MOST_HOPS + 1):
        paths = itertools.product(*[RELATIONS] * hops, PEOPLE)
        texts = [lookup.QUESTION + "".join(path) for path in paths]
        own = [text for text in texts if small.belongs(text, split, validation)]
        by_hops.append([{"prompt": text, "answer": answer_to(text)} for text in own])
    if kind == "prompts":
        return by_hops[-1]
    rng = random.Random(split)
    rows = [row for of_hops in by_hops for row in rng.choices(of_hops, k=320)]
    rows += [{"prompt": ASK + person, "answer": person.strip()} for person in PEOPLE] * 60
    rng.shuffle(rows)
    return rljax.envs.record(env, env.demonstrate, rows, 5760 if split == "train" else 32, max_turns)


def config(method: str, settings: small.Settings) -> ConfigDict:
    usual = small.for_episodes(Chains.words, turns=_MOST_HOPS + 2, tokens=_MOST_HOPS + 2) | {
        "model.scratch.rope_theta": 100.0,
        "eval.samples": 4,
    }
    return rljax.text_config(method, env=Chains, source=questions, settings=usual | settings)


_CLONING = {"steps": 800, "rollout.prompts": 32, "optimizer.learning_rate": 8e-3, "optimizer.schedule": "linear"}
START = Arm("chains clone", config("sft", _CLONING))
