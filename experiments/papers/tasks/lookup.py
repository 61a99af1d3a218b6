"""Questions of one to three hops about a table of 200 facts, which the model can search.

A question is like "Who is the boss of friend of 7." The reply " friend of 7." searches, and is told " 12." The reply
"Answer: 12." ends the episode, and earns 1 if it is right. Each reply is two tokens, and the model sees all earlier
turns.
"""

import dataclasses
import itertools
import random
from typing import NamedTuple

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments.papers.tasks import small

RELATIONS = (" boss of", " friend of", " rival of", " tutor of", " guest of")
PEOPLE = tuple(f" {number}." for number in range(40))
QUESTION = "Who is the"
ANSWER = "Answer:"
NOTHING = " Not found."
HOPS = (1, 2, 3)
TURNS = 6

# A search, such as " boss of 7.", with its result.
FACTS = {
    relation + person: random.Random(relation + person).choice(PEOPLE) for relation in RELATIONS for person in PEOPLE
}


class State(NamedTuple):
    answer: str
    person: str  # the last that was found
    relations: tuple[str, ...]  # those that a search for each hop in turn would still have to follow


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookup:
    """The environment.

    Attributes:
      search_reward: what any search earns that finds someone, whether or not it helps.
      skill: how often `demonstrate` makes the right move. Otherwise it follows any relation, or answers too soon.
    """

    search_reward: float = 0.0
    skill: float = 0.5

    words = (QUESTION, ANSWER, NOTHING, *RELATIONS, *PEOPLE)

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        return State(f" {task['answer']}", task["person"], tuple(task["relations"])), ""

    def step(self, state: State, action: str) -> Step:
        reply = action.strip()
        if reply.startswith(ANSWER):
            right = reply == ANSWER + state.answer
            return Step(state, "", float(right), done=True, solved=right)
        found = FACTS.get(f" {reply}")
        if not found:
            return Step(state, NOTHING, legal=False, solved=False)
        return Step(State(state.answer, found, state.relations[1:]), found, self.search_reward, solved=False)

    def last_reward(self, state: State) -> float:
        """Running out of turns is a failure, so no critic bootstraps."""
        return 0.0

    def demonstrate(self, state: State, rng: random.Random) -> str:
        """A careless searcher, who never notices a wrong turn."""
        move = state.relations[0] if state.relations else ANSWER
        if rng.random() >= self.skill:
            move = rng.choice((*RELATIONS, ANSWER))
        return move + state.person


def question(person: str, relations: tuple[str, ...]) -> Row:
    """The row that asks who is reached from a person by following the relations in order."""
    found = person
    for relation in relations:
        found = FACTS[relation + found]
    prompt = QUESTION + "".join(reversed(relations)) + person
    return {"prompt": prompt, "person": person, "relations": list(relations), "answer": found.strip()}


def questions(split: str, kind: str, env: Lookup, max_turns: int, *, validation: bool = False) -> list[Row]:
    """As many questions of each number of hops; or, for cloning, the careless searcher's episodes on them."""
    rows = []
    for hops in HOPS:
        every = [question(person, path) for person in PEOPLE for path in itertools.product(RELATIONS, repeat=hops)]
        allowed = [row for row in every if small.belongs(row["prompt"], split, validation)]
        random.Random(hops).shuffle(allowed)
        rows += allowed[: 120 if split == "train" else 24]
    if kind == "prompts":
        return rows
    return rljax.envs.record(env, env.demonstrate, rows, 8000, max_turns)


def config(method: str, settings: small.Settings | None = None) -> ConfigDict:
    """A run of 960 episodes."""
    shared = small.for_episodes(Lookup.words, turns=TURNS, tokens=2) | {
        "steps": 30,
        "rollout.prompts": 4,
        "optimizer.learning_rate": 3e-3,
        "eval.samples": 6,
    }
    made = rljax.text_config(method, env=Lookup, source=questions, settings=shared)
    return rljax.config.override(made, settings or {})


_CLONING = {"steps": 750, "rollout.prompts": 32, "optimizer.learning_rate": 1e-2, "optimizer.schedule": "linear"}
START = Arm("lookup clone", config("sft", _CLONING))


def arm(name: str, method: str, settings: small.Settings | None = None, tokens: int = 0) -> Arm:
    """An arm that starts from a clone of the careless searcher."""
    return Arm(name, config(method, settings), uses={"init_from": START}, tokens=tokens)


TASK = "`lookup`: answer questions of one to three hops by searching a table of facts."
FIGURE = "Fraction of held-out questions that are answered correctly"
SUCCESS = "eval/pass@1"
GRPO = arm("GRPO", "grpo")
