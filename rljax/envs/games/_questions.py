"""LMRL Gym's twenty questions, with a small table of objects in place of its oracle model."""

import dataclasses
import random
import re
from collections.abc import Callable
from typing import Any

from rljax.envs.protocol import Step, called, normalised

State = tuple[str, tuple[tuple[str, bool], ...]]  # the secret, and the questions so far with their answers

# What is true of each object. The table is model-written.
_TABLE = {
    "dog": "alive animal furry pet legged",
    "rabbit": "alive animal furry pet legged small",
    "horse": "alive animal furry large legged ridden",
    "bear": "alive animal furry large legged",
    "parrot": "alive animal flying pet legged small",
    "eagle": "alive animal flying legged",
    "bee": "alive animal flying legged small",
    "goldfish": "alive animal aquatic pet small",
    "whale": "alive animal aquatic large",
    "snake": "alive animal",
    "oak": "alive plant large wooden",
    "rose": "alive plant small",
    "apple": "edible plant small sweet round",
    "banana": "edible plant small sweet",
    "onion": "edible plant small round",
    "carrot": "edible plant small",
    "cake": "edible sweet round",
    "bread": "edible",
    "car": "metal large ridden wheeled",
    "bicycle": "metal ridden wheeled",
    "airplane": "metal large ridden wheeled flying",
    "ship": "metal large ridden aquatic",
    "canoe": "wooden ridden aquatic",
    "chair": "wooden legged",
    "pencil": "wooden small",
    "spoon": "metal small",
    "coin": "metal small round",
    "ball": "round",
    "kite": "flying",
    "lamp": "electric",
    "phone": "electric small",
    "fridge": "electric metal large",
}
_TRAITS = sorted({trait for traits in _TABLE.values() for trait in traits.split()})
_QUESTIONS = [f"Is it {trait}?" for trait in _TRAITS]
_FILLERS = {"is", "it", "the", "a", "an", "object", "thing", "your", "word", "secret"}


def _meant(question: str) -> str:
    return " ".join(word for word in re.findall(r"[a-z]+", question.lower()) if word not in _FILLERS)


def table_oracle(secret: str, question: str) -> bool:
    """Yes to "Is it X?" where X is the secret or one of its traits, and no to all else."""
    return _meant(question) in (secret, *_TABLE.get(secret, "").split())


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwentyQuestions:
    """Each of up to 20 questions costs 1, but for the one that names the secret and nothing else.

    Attributes:
      oracle: `oracle(secret, question)` says yes or no, and may be `async`. It never sees earlier questions.
      skill: how often `demonstrate` asks what best halves the objects that are left. Otherwise it asks of any trait.
    """

    oracle: Callable[[str, str], Any] = table_oracle
    skill: float = 0.07

    prompt = "I am thinking of an object. Find it with questions that I can answer with yes or no.\n"
    fixed_tasks = True  # the published score is over all of them
    words = (prompt, "Yes.\n", "No.\n", *_QUESTIONS, *(f"Is it the {name}?" for name in _TABLE))

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """Every object, in both splits."""
        return [{"secret": name} for name in _TABLE]

    def reset(self, task: dict[str, Any], seed: int) -> tuple[State, str]:
        return (task["secret"], ()), ""

    def step(self, state: State, action: str) -> Step:
        secret, asked = state
        yes = bool(called(self.oracle, secret, action.strip()))
        won = yes and _meant(action) == _meant(secret)
        asked = (*asked, (action.strip(), yes))
        seen = "Yes.\n" if yes else "No.\n"
        anchor = str(sorted(asked))
        return Step((secret, asked), seen, won - 1.0, won or len(asked) == 20, solved=won, anchor=anchor)

    def demonstrate(self, state: State, rng: random.Random) -> str:
        if rng.random() >= self.skill:
            return rng.choice(_QUESTIONS)
        left = [x for x in _TABLE if all(table_oracle(x, question) == yes for question, yes in state[1])] or [*_TABLE]
        if len(left) <= 2:
            return f"Is it the {rng.choice(left)}?"
        return min(_QUESTIONS, key=lambda x: abs(2 * sum(table_oracle(name, x) for name in left) - len(left)))

    def score(self, mean_return: float) -> float:
        return normalised(mean_return, -20, -17.3, -12.6)
