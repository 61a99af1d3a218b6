"""Growing trees of episodes, in which several replies follow the same turns."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

import jax
import numpy as np

from rljax.collection import fork_batch
from rljax.collection.episode import Episode
from rljax.collection.fork import Fork
from rljax.collection.player import Draw, Memo, Player, as_draws
from rljax.collection.playing import Playing
from rljax.collection.rollout import Rollout
from rljax.data.tasks import Task
from rljax.envs.pool import EnvConfig, Games
from rljax.envs.positions import Position, Positions
from rljax.errors import UsageError, require
from rljax.models.packed import coarse
from rljax.sampling.forking import ForkingSession
from rljax.types import Rollouts


class _Move(NamedTuple):
    """A reply that has yet to reach the environment."""

    parent: Fork
    player: Player  # a copy of the parent's, with the reply
    action: str
    share: float = 1.0


def check(env: EnvConfig | None, carries_over: bool) -> None:
    """Refuses a run whose episodes cannot be forked."""
    if env is None:
        raise UsageError("Forking episodes needs an experiment with an environment, such as maze.")
    require(not carries_over, "Forks cannot be carried over to a later step. Set rollout.carry_over to 0.")
    if hasattr(env.env, "fork"):
        require(callable(env.env.fork), f"This environment forbids forking its episodes: its fork is {env.env.fork!r}.")


class Forks:
    """Lets a collector or an evaluation branch an episode at any turn, as often as it needs, to grow a tree.

        with Forks(rollout, tasks) as forks:
            first_turns = [children[0] for children in forks.expand(forks.roots, 1)]
            ...
            return forks.batch(groups)

    Each fork has its own state of the environment, and its replies are sampled from a copy of its parent's KV cache.
    Leaving the block closes every state. A reply's random key depends only on its tree and on how many replies that
    tree has sampled.

    Args:
      rollout: the step's rollout, in a run with an environment. Counts and timings are added to its metrics.
      tasks: a task for each tree.
      temperature: by default the run's.

    Attributes:
      roots: each task's episode before its first turn. It is filled when the block is entered.
    """

    def __init__(self, rollout: Rollout, tasks: Sequence[Task], temperature: float | None = None):
        check(rollout.env if isinstance(rollout, Playing) else None, rollout.carrier is not None)
        assert isinstance(rollout, Playing)
        self.rollout = rollout
        self.tasks = tasks
        self.roots: list[Fork] = []
        self._sampler = rollout.sampler_at(temperature)
        self._key = rollout.next_key()
        self._drawn = [0] * len(tasks)  # the replies of each tree
        self._memo: Memo = {}
        self._kept: set[Fork] = set()  # those that are neither over nor released
        self._stack: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        rollout = self.rollout
        carried = rollout.open_episodes.most if rollout.open_episodes else 0
        with rollout.device_lock():  # even if nothing is sampled, since an update may wait for that
            self._session = ForkingSession(self._sampler, rollout.model, rollout.max_tokens)
        with contextlib.ExitStack() as stack:
            self._positions = Positions(stack.enter_context(Games.open(rollout.env)), rollout.env.sessions - carried)
            seeds = rollout.seeds({task.id for task in self.tasks})
            with rollout.timed("time/env"):
                starts = self._positions.start([task.row for task in self.tasks], [seeds[t.id] for t in self.tasks])
            self.roots = [self._root(tree, start) for tree, start in enumerate(starts)]
            self._settle(self.roots)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        assert self._stack
        self._stack.close()
        self._stack = None
        self.rollout.counts["read_tokens"] += self._session.read
        self.rollout.counts["env/copies"] += self._positions.copied
        self.rollout.counts["env/replayed_steps"] += self._positions.replayed
        del self._session  # with its caches

    def expand(
        self, forks: Sequence[Fork], width: int | Sequence[int], *, merge: bool = False, keep: bool = True
    ) -> list[list[Fork]]:
        """Samples replies after each fork, and plays each reply in its own state. Returns each fork's new children.

        Args:
          forks: the forks to expand. None may be `over`.
          width: the number of replies, as one number for all forks or as one for each.
          merge: of a fork's replies with the same `action`, plays only the first. That child's `share` counts them all.
          keep: if false, the given forks are released, which saves one copy of each fork's state.
        """
        self._check_open(forks)
        widths = [width] * len(forks) if isinstance(width, int | np.integer) else list(width)
        require(len(widths) == len(forks), f"There are {len(forks)} forks to expand, and {len(widths)} widths.")
        require(min(widths, default=0) >= 0, f"A fork cannot have {min(widths, default=0)} replies.")
        draws = iter(self._sample([fork for fork, count in zip(forks, widths, strict=True) for _ in range(count)]))
        groups = []
        for fork, count in zip(forks, widths, strict=True):
            moves: dict[object, _Move] = {}
            for index in range(count):
                player = fork.player.copy()
                action = player.act(next(draws), self._memo)
                self.rollout.counts["env/cut_replies"] += not action.finished
                name = action.strip() if merge else index
                move = moves.get(name, _Move(fork, player, action, share=0.0))
                moves[name] = move._replace(share=move.share + 1)
            groups.append([move._replace(share=move.share / count) for move in moves.values()])
        children = iter(self._play([move for group in groups for move in group], keep))
        if not keep:
            self.release(forks)
        return [[next(children) for _ in group] for group in groups]

    def write(self, forks: Sequence[Fork], replies: Sequence[str]) -> list[Fork]:
        """Plays a written reply after each fork, and returns the children. In a batch, its tokens are `given`."""
        self._check_open(forks)
        require(len(replies) == len(forks), f"There are {len(forks)} forks, and {len(replies)} replies.")
        players = [fork.player.copy() for fork in forks]
        moves = [_Move(forks[i], player, player.write(replies[i])) for i, player in enumerate(players)]
        return self._play(moves, keep=True)

    def finish(self, forks: Sequence[Fork], *, keep: bool = True) -> list[Fork]:
        """Plays each fork's episode to its end, with one reply at each turn. Returns the last fork of each.

        A fork that is already `over` is returned as it is. The given forks are kept. The forks in between are kept too,
        unless `keep` is false.
        """
        ends = list(forks)
        keeps = True
        while going := [place for place, fork in enumerate(ends) if not fork.over]:
            for place, (child,) in zip(going, self.expand([ends[i] for i in going], 1, keep=keeps), strict=True):
                ends[place] = child
            keeps = keep
        return ends

    def release(self, forks: Iterable[Fork]) -> None:
        """Closes these forks' states, and frees their KV caches. Expanding one afterwards replays its actions."""
        forks = list(forks)
        self._kept.difference_update(forks)
        with self.rollout.timed("time/env"):
            self._positions.close(fork.position for fork in forks)

    def batch(self, groups: Sequence[Sequence[Fork]], *, shared: Literal["once", "each"] | None = None) -> Rollouts:
        """Scores episodes, and returns their batch. A fork that is not `over` counts as a truncated episode.

        The batch has `fork_ids` [P, G, K]. Two rows of a group have the same id where they share a turn, and -1 where a
        row has no turn.

        Args:
          groups: each has one or more forks of the same task. Smaller groups are padded with invalid rows.
          shared: is required if rows share a turn. With "once", only the first such row has the turn in its `mask`, and
            `advantages.tree_relative` gives it the credit of all those rows. With "each", every row trains on the turn.
        """
        self._check_open(())
        require(groups and all(groups), "A batch needs a group, and a fork in each group.")
        require(
            all(fork.task.id == group[0].task.id for group in groups for fork in group),
            "The forks of a group must belong to the same task.",
        )
        require(shared in ("once", "each", None), f'shared must be "once" or "each", not {shared!r}.')
        require(
            shared or not any(map(fork_batch.share_a_turn, groups)),
            'Some of these episodes share a turn. Pass shared="once" to train on it once, with '
            'advantages.tree_relative; or shared="each" to train on it in each of its episodes.',
        )
        episodes = {fork: fork.player.episode for group in groups for fork in group}
        unfinished = [fork for fork in episodes if not fork.over]
        with self.rollout.timed("time/env"):
            last_rewards = self._positions.last_rewards([fork.position for fork in unfinished], keep=True)
        for fork, reward in zip(unfinished, last_rewards, strict=True):
            episodes[fork] = episodes[fork].copy()
            episodes[fork].cut_off = True
            episodes[fork].settle(reward)
        batch = fork_batch.scored(self.rollout, groups, episodes)
        return fork_batch.without_repeats(batch) if shared == "once" else batch

    def correct(self, forks: Sequence[Fork]) -> list[bool]:
        """Scores each fork's episode alone with the run's rewards, and returns whether it is correct.

        An evaluation that selects episodes by this has seen the answers, so its score is a pass@k. The metric
        `attempts_scored` counts the episodes that were scored.
        """
        self.rollout.counts["attempts_scored"] += len(forks)
        return self.batch([[fork] for fork in forks]).correct[:, 0].tolist() if forks else []

    def _check_open(self, forks: Sequence[Fork]) -> None:
        require(self._stack, "Use forks inside `with Forks(rollout, tasks) as forks:`, so that all are closed.")
        require(
            not any(fork.over for fork in forks),
            "An episode that is over cannot be continued. Check a fork's `over` before you expand it.",
        )

    def _root(self, tree: int, start: Position) -> Fork:
        player = Player(
            episode=Episode(self.tasks[tree], self.rollout.contexts),
            sampler=self._sampler,
            seed=start.seed,
            key_at=np.zeros,  # unused, since `_keys` numbers the replies of a whole tree
            prefix=[],
            max_turns=self.rollout.env.settings.max_turns,
            max_tokens=self.rollout.max_tokens,
        )
        return Fork(tree, None, player, start, player.see(start.outcomes[-1]))

    def _play(self, moves: Sequence[_Move], keep: bool) -> list[Fork]:
        """Gives each move to the environment, and returns the new forks."""
        with self.rollout.timed("time/env"):
            parents = [move.parent.position for move in moves]
            positions = self._positions.step(parents, [move.action for move in moves], keep)
        children = []
        for (parent, player, _, share), position in zip(moves, positions, strict=True):
            prompt = player.see(position.outcomes[-1])
            children.append(Fork(parent.tree, parent, player, position, prompt, share, cached=parent.cached))
            parent.children.append(children[-1])
        self.rollout.counts["env/steps"] += len(children)
        self.rollout.counts["env/illegal"] += sum(not child.step.legal for child in children)
        self._settle(children)
        return children

    def _settle(self, forks: Sequence[Fork]) -> None:
        """Keeps the new forks that can go on, and ends the others."""
        self._kept.update(forks)
        ended = [fork for fork in forks if fork.over]
        cut_off = [fork for fork in ended if fork.player.episode.cut_off]
        with self.rollout.timed("time/env"):
            last_rewards = self._positions.last_rewards([fork.position for fork in cut_off], keep=False)
        for fork, reward in zip(cut_off, last_rewards, strict=True):
            fork.player.end(reward)
        self.release(ended)
        self.rollout.counts["env/episodes"] += len(ended)
        self.rollout.counts["env/errors"] += sum(bool(fork.player.episode.failure) for fork in ended)

    def _sample(self, forks: Sequence[Fork]) -> list[Draw]:
        """Draws a reply after each fork, as many at a time as the sampler has room for."""
        draws = []
        for first in range(0, len(forks), self._session.room):
            wave = forks[first : first + self._session.room]
            prompts = {row: fork.prompt for row, fork in enumerate(wave) if fork.prompt}
            self._session.keep_only({fork.cached for fork in (*self._kept, *forks[first:])})
            with self.rollout.timed("time/sample"), self.rollout.device_lock(), jax.profiler.TraceAnnotation("sample"):
                draws += as_draws(self._session(prompts, self._keys(wave), self._choices(wave)))
            for row, prompt in prompts.items():
                wave[row].cached = tuple(prompt[:-1])
        self.rollout.counts["sampled_tokens"] += sum(len(draw.tokens) for draw in draws)
        return draws

    def _keys(self, forks: Sequence[Fork]) -> np.ndarray:
        """The data of a new random key for each fork. Further rows only keep the number of shapes small."""
        trees_and_draws = np.zeros((coarse(len(forks), 64), 2), np.uint32)
        for row, fork in enumerate(forks):
            trees_and_draws[row] = fork.tree, self._drawn[fork.tree]
            self._drawn[fork.tree] += 1
        return np.asarray(_reply_keys(self._key, trees_and_draws))

    def _choices(self, forks: Sequence[Fork]) -> np.ndarray | None:
        """[N, C, T]: the texts that each fork's next reply is held to, as `Session` takes them."""
        own = {row: fork.player.choices(self._memo) for row, fork in enumerate(forks)}
        held = {row: choices for row, choices in own.items() if choices is not None}
        if not held:
            return None
        padded = np.zeros((len(forks), max(map(len, held.values())), self._sampler.max_new_tokens), np.int32)
        for row, choices in held.items():
            padded[row, : len(choices)] = choices
        return padded


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _reply_keys(key: jax.Array, tree_and_draw: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, tree_and_draw[0]), tree_and_draw[1]))
