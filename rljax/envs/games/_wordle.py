"""LMRL Gym's Wordle."""

import dataclasses
import functools
import random
import string
from typing import Any

import mnemonic

from rljax.envs.protocol import Step, normalised

State = tuple[str, tuple[str, ...], int]  # the secret, the legal guesses so far, and how many are left

# The five-letter words of the BIP 39 English list (MIT licence).
_WORDS = tuple(word for word in mnemonic.Mnemonic("english").wordlist if len(word) == 5)


def feedback(guess: str, secret: str) -> str:
    """A letter that is anywhere in the secret is yellow, however often it is guessed."""
    return " ".join("g" if x == y else "y" if x in secret else "b" for x, y in zip(guess, secret, strict=True))


@functools.lru_cache(1 << 14)
def _consistent(clues: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    return tuple(x for x in _consistent(clues[:-1]) if feedback(clues[-1][0], x) == clues[-1][1]) if clues else _WORDS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wordle:
    """Six guesses at a word, and each wrong one costs 1. One that is not on the list gets an empty line.

    Attributes:
      illegal_reward: for such a guess.
      skill: how often `demonstrate` guesses a word that fits all feedback. Otherwise it guesses any.
    """

    illegal_reward: float = -1.0
    skill: float = 0.33

    prompt = "Guess the five-letter word. g: the right place, y: another place, b: not in it.\n"
    fixed_tasks = True  # the published score is over all of them
    words = (prompt, *(f" {letter}" for letter in string.ascii_lowercase))

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """Every word, in both splits."""
        return [{"secret": word} for word in _WORDS]

    def reset(self, task: dict[str, Any], seed: int) -> tuple[State, str]:
        if task["secret"] not in _WORDS:
            raise ValueError(f"{task['secret']!r} is not on the list of words")
        return (task["secret"], (), 6), ""

    def step(self, state: State, action: str) -> Step:
        (secret, guesses, left) = state
        guess = "".join(action.split()).lower()
        legal = guess in _WORDS
        won = guess == secret
        guesses += (guess,) * legal
        seen, reward = (feedback(guess, secret), won - 1.0) if legal else ("", self.illegal_reward)
        after = secret, guesses, left - 1
        return Step(after, seen + "\n", reward, won or left == 1, legal=legal, solved=won, anchor=str(after))

    def demonstrate(self, state: State, rng: random.Random) -> str:
        secret, guesses, _ = state
        clues = tuple((guess, feedback(guess, secret)) for guess in guesses)
        return " ".join(rng.choice(_consistent(clues) if rng.random() < self.skill else _WORDS))

    def score(self, mean_return: float) -> float:
        return normalised(mean_return, -6, -4.12, -1.94)
