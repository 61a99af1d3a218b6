"""Evaluating control agents: one whole episode in each of some fresh environments."""

import contextlib
import math
import random
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.control import _recordings
from rljax.control._actor import Actor, Position
from rljax.control.agent import Agent
from rljax.control.simulators import _pictures
from rljax.control.simulators.simulators import Gymnasium, simulator
from rljax.types import Batch, State

_LONGEST_FILM = 1000


class Evaluator:
    def __init__(self, agent: Agent, config: ConfigDict):
        self.agent = agent
        self.config = config
        self.settings = config.eval
        self.arena = Actor(agent, simulator(config.env), config.eval.episodes, config.eval.explore)

    def __call__(self, state: State, keys: Array) -> Batch:
        with _keeping_global_generators():
            parts = [
                steps if self.settings.record else steps._replace(obs=None, next_obs=None, action=None)
                for steps in self.arena.first_episodes(state, keys, self.settings.max_steps)
            ]
        steps = jax.tree.map(lambda *x: np.concatenate(x, 1).swapaxes(1, 2), *parts)  # [seeds, episodes, T]
        returns = steps.reward.sum(-1, np.float64, where=steps.valid)
        lengths = steps.valid.sum(-1)
        samples = []
        for at, length in np.ndenumerate(lengths):
            episode = jax.tree.map(lambda x, at=at, length=length: x[at][:length], steps)
            row = {"seed": self.config.seed + at[0], "reward": returns[at], "length": int(length)}
            whole = _recordings.row_of(episode, self.agent.spec) if self.settings.record else {}
            samples.append(row | {"terminated": bool(episode.terminated[-1])} | whole)
        by_seed = returns.mean(1)
        units = by_seed if len(by_seed) > 1 else returns[0]
        error = units.std(ddof=1) / math.sqrt(len(units)) if len(units) > 1 else math.nan
        metrics = {"score": by_seed.mean(), "stderr": error, "length/mean": lengths.mean()}
        if len(by_seed) > 1:
            metrics |= {"median": np.median(by_seed)} | {
                f"seed_{self.config.seed + i}": x for i, x in enumerate(by_seed)
            }
        return Batch(None, {name: float(x) for name, x in metrics.items()} | {"episodes": returns.size}, samples)

    def film(self, state: State, keys: Array, path: str) -> None:
        shown = self.arena.simulator
        pictures = []
        shown = shown if shown.pure else Gymnasium(self.config.env, render_mode="rgb_array")

        def watch(at: Position) -> None:
            pictures.append(_pictures.picture(shown, at.env, at.obs))

        first = jax.tree.map(lambda x: x[:1], meshes.fetch({name: state[name] for name in ("agent", "scales")}))
        arena = Actor(self.agent, shown, 1, self.settings.explore)
        most = min(self.settings.max_steps, _LONGEST_FILM)
        list(arena.first_episodes(state | first, keys[:1], most, 1, watch))
        _pictures.save_gif(pictures, path)


@contextlib.contextmanager
def _keeping_global_generators() -> Iterator[None]:
    """An environment may seed these when it is reset. Training would then repeat itself after every evaluation."""
    of_numpy = np.random.get_state()
    of_python = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
