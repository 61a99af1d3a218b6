"""LMRL Gym's Wordle."""

import dataclasses
import functools
import random
import string
from typing import NamedTuple

import mnemonic

from rljax.data.json_rows import Row
from rljax.envs.games._lmrl_score import normalised_score
from rljax.envs.protocol import Step


class State(NamedTuple):
    secret: str
    guesses: tuple[str, ...]  # the legal ones so far
    guesses_left: int


# The five-letter words of the BIP 39 English list (MIT licence).
_WORDS = tuple(word for word in mnemonic.Mnemonic("english").wordlist if len(word) == 5)


def feedback(guess: str, secret: str) -> str:
    """Colours each letter of a guess. One that is elsewhere in the secret is yellow, however often it is guessed."""
    colours = []
    for letter, wanted in zip(guess, secret, strict=True):
        if letter == wanted:
            colours.append("g")
        elif letter in secret:
            colours.append("y")
        else:
            colours.append("b")
    return " ".join(colours)


@functools.lru_cache(1 << 14)
def _consistent(clues: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    """The words that could be the secret, given pairs of a guess and its feedback."""
    if not clues:
        return _WORDS
    guess, colours = clues[-1]
    return tuple(word for word in _consistent(clues[:-1]) if feedback(guess, word) == colours)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wordle:
    """LMRL Gym's Wordle, in which the model has six guesses at a word.

    Each wrong guess costs 1. One that is not on the list gets an empty line.

    Attributes:
      illegal_reward: the reward for such a guess.
      skill: how often `demonstrate` guesses a word that fits all feedback. Otherwise it guesses any.
    """

    illegal_reward: float = -1.0
    skill: float = 0.33

    prompt = "Guess the five-letter word. g: the right place, y: another place, b: not in it.\n"
    fixed_tasks = True  # the published score is over all of them
    words = (prompt, *(f" {letter}" for letter in string.ascii_lowercase))

    def tasks(self, split: str) -> list[Row]:
        """A task for each word, in either split."""
        return [{"secret": word} for word in _WORDS]

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        if task["secret"] not in _WORDS:
            raise ValueError(f"{task['secret']!r} is not on the list of words")
        return State(task["secret"], guesses=(), guesses_left=6), ""

    def step(self, state: State, action: str) -> Step:
        guess = "".join(action.split()).lower()
        legal = guess in _WORDS
        won = guess == state.secret
        after = state._replace(guesses_left=state.guesses_left - 1)
        if legal:
            after = after._replace(guesses=(*state.guesses, guess))
            observation = feedback(guess, state.secret) + "\n"
            reward = 0.0 if won else -1.0
        else:
            observation = "\n"
            reward = self.illegal_reward
        done = won or after.guesses_left == 0
        return Step(after, observation, reward, done, legal=legal, solved=won, anchor=str(tuple(after)))

    def demonstrate(self, state: State, rng: random.Random) -> str:
        candidates = _WORDS
        if rng.random() < self.skill:
            candidates = _consistent(tuple((guess, feedback(guess, state.secret)) for guess in state.guesses))
        return " ".join(rng.choice(candidates))

    def score(self, mean_return: float) -> float:
        return normalised_score(mean_return, worst=-6, average=-4.12, best=-1.94)
