"""Games in which roles take turns. Each role has an episode of its own, with only what it was shown and has said."""

import collections
import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

from rljax.chat import read_text
from rljax.collection.episode import Episode
from rljax.collection.player import Memo, Player, as_draws
from rljax.collection.playing import Playing
from rljax.data.tasks import Task
from rljax.data.values import Text
from rljax.envs.pool import Games
from rljax.envs.protocol import Action, Step
from rljax.errors import require, unknown
from rljax.models import LanguageModel
from rljax.rewards.failures import Failure
from rljax.sampling import Samples

Script: TypeAlias = Callable[[Text, random.Random], str]  # a player: from an observation to a reply
Sample: TypeAlias = Callable[[LanguageModel, list[list[int]], int], Samples]  # of a model, prompts and a group's size


@dataclasses.dataclass
class Match:
    """One game. Call `see` with each outcome of the environment, until it is `over`."""

    task: Task
    players: dict[str, Player]  # of the roles that a model plays
    returns: dict[str, float]  # of every role
    max_turns: int  # of each role
    role: str = ""  # whose turn it is
    observation: Text = ""  # what that role is shown
    prompt: list[int] = dataclasses.field(default_factory=list)  # its whole context, if a model plays it
    over: bool = False
    failure: Failure | None = None
    illegal: int = 0  # moves
    _turns: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # A role learns how its move has fared only at its next turn. Until then, its rewards and legality wait here.
    _owed: dict[str, float] = dataclasses.field(default_factory=dict)
    _legal: dict[str, bool] = dataclasses.field(default_factory=dict)

    @property
    def moves(self) -> int:
        return self._turns.total()

    def see(self, outcome: Step | Failure) -> None:
        """Records the outcome of the reset, or of the move of `role`."""
        if self.role:
            self._turns[self.role] += 1
        if isinstance(outcome, Failure):
            self._fail(outcome)
            return
        self._share_rewards(outcome)
        if outcome.done or outcome.truncated:
            self._end(outcome.done, outcome.solved)
            return
        require(
            outcome.role, "Each step of a game must say whose turn it is, as in Step(state, observation, role='X')."
        )
        require(
            not outcome.choices,
            "A game of several roles cannot restrict replies with `choices`. Leave that field of the Step empty.",
        )
        self._check_role(outcome.role)
        self.role = outcome.role
        self.observation = outcome.observation
        if self._turns[self.role] >= self.max_turns:
            self._end(done=False)
        elif self.role in self.players:
            self._show(outcome)

    def lead(self, role: str) -> float:
        """By how much a role's return exceeds the best of the others'. A move that broke the game has lost it."""
        if self.failure:
            return -1.0
        return self.returns[role] - max(value for other, value in self.returns.items() if other != role)

    def counts_for(self, role: str) -> bool:
        """Whether the game has an outcome for a role."""
        return not self.failure or (self.failure.of_reply and role == self.role)

    def _check_role(self, role: str) -> None:
        if role not in self.returns:
            raise unknown("role (recipe.roles.names) in the environment's step", role, self.returns)

    def _share_rewards(self, step: Step) -> None:
        earned = list((step.rewards or {}).items())
        if self.role:
            earned.append((self.role, step.reward))
            self._legal[self.role] = step.legal
            self.illegal += not step.legal
        for role, reward in earned:
            self._check_role(role)
            self.returns[role] += reward
            self._owed[role] = self._owed.get(role, 0.0) + reward

    def _own_view(self, role: str, step: Step) -> Step:
        """The step as a role's episode records it. What it earns before its first move goes to that move."""
        reward = self._owed.pop(role, 0.0) if self._turns[role] else 0.0
        return step._replace(role="", rewards=None, reward=reward, legal=self._legal.get(role, True))

    def _show(self, step: Step) -> None:
        player = self.players[self.role]
        prompt = player.see(self._own_view(self.role, step._replace(solved=None)))
        if prompt:
            self.prompt = prompt
            return
        player.end(0.0)  # its context has no more room
        if player.episode.failure:
            self._fail(player.episode.failure)
        else:
            self._end(done=False)

    def _end(self, done: bool, solved: bool | None = None) -> None:
        """A game that is cut off ends with what each role has earned so far, so no value is bootstrapped."""
        self.over = True
        for role, player in self.players.items():
            if not player.over:
                won = self.lead(role) > 0 if solved is None else solved
                player.see(self._own_view(role, Step(None, "", done=done, truncated=not done, solved=won, anchor="")))
                player.end(None if done else 0.0)

    def _fail(self, failure: Failure) -> None:
        """Only the role that has just moved can be to blame. The others' episodes are left out."""
        self.over = True
        self.failure = failure
        for role, player in self.players.items():
            if not player.over:
                is_its_own = role == self.role or not self.role
                player.see(failure if is_its_own else failure._replace(of_reply=False))
                player.end()


def play_matches(
    rollout: Playing,
    tasks: Sequence[Task],
    group_size: int,
    movers: Mapping[str, Script | LanguageModel],
    sample: Sample,
) -> list[Match]:
    """Plays a group of games for each task, all of which begin with the same seed. Returns them group by group."""
    require(len(movers) > 1, "A game needs at least two roles in recipe.roles.names.")
    seeds = rollout.seeds({task.id for task in tasks})
    models = {role: mover for role, mover in movers.items() if isinstance(mover, LanguageModel)}
    scripts = {role: mover for role, mover in movers.items() if not isinstance(mover, LanguageModel)}
    rng = random.Random(np.asarray(jax.random.key_data(rollout.next_key())).tobytes())
    max_turns = rollout.env.settings.max_turns
    max_tokens = rollout.max_tokens

    def match_of(task: Task) -> Match:
        players = {
            role: Player(Episode(task, rollout.contexts), rollout.sampler, 0, _no_key, [], max_turns, max_tokens)
            for role in models
        }
        return Match(task, players, dict.fromkeys(movers, 0.0), max_turns)

    matches = [match_of(task) for task in tasks for _ in range(group_size)]
    memo: Memo = {}
    for first in range(0, len(matches), rollout.env.sessions):
        playing = dict(enumerate(matches[first : first + rollout.env.sessions]))
        with Games.open(rollout.env) as games:
            for seat, match in playing.items():
                games.reset(seat, match.task.row, seeds[match.task.id])
            while playing := _after_outcomes(rollout, games, playing):
                for seat, action in (
                    _sampled(playing, models, sample, memo) | _scripted(playing, scripts, rng)
                ).items():
                    games.step(seat, action)

    counts = rollout.counts
    counts["env/episodes"] += len(matches)
    counts["env/steps"] += sum(match.moves for match in matches)
    counts["env/illegal"] += sum(match.illegal for match in matches)
    counts["env/errors"] += sum(bool(match.failure) for match in matches)
    counts["env/cut_replies"] += sum(player.cut_replies for match in matches for player in match.players.values())
    return matches


def _after_outcomes(rollout: Playing, games: Games, playing: Mapping[int, Match]) -> dict[int, Match]:
    """Waits for the environment of every game, and returns those that go on, by their seats."""
    with rollout.timed("time/env"):
        while waiting := [seat for seat in playing if seat not in games.outcomes]:
            games.wait(waiting)
    for seat, match in playing.items():
        match.see(games.outcomes.pop(seat))
    return {seat: match for seat, match in playing.items() if not match.over}


def _sampled(
    playing: Mapping[int, Match], models: Mapping[str, LanguageModel], sample: Sample, memo: Memo
) -> dict[int, Action]:
    """The moves of the roles that models play. Roles with the same weights share a call of the sampler."""
    actions = {}
    for model in {id(model): model for model in models.values()}.values():
        seats = [seat for seat, match in playing.items() if models.get(match.role) is model]
        if not seats:
            continue
        samples = sample(model, [playing[seat].prompt for seat in seats], 1)
        draws = as_draws(Samples(**jax.tree.map(lambda array: array[:, 0], vars(samples))))
        for seat, draw in zip(seats, draws, strict=True):
            match = playing[seat]
            actions[seat] = match.players[match.role].act(draw, memo)
    return actions


def _scripted(playing: Mapping[int, Match], scripts: Mapping[str, Script], rng: random.Random) -> dict[int, Action]:
    return {
        seat: Action.of_reply(read_text(str(scripts[match.role](match.observation, rng))))
        for seat, match in playing.items()
        if match.role in scripts
    }


def _no_key(turn: int) -> np.ndarray:
    raise AssertionError("The turns of a game take their keys from the rollout.")
