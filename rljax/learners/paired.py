"""An online learner that trains a second model beside the policy."""

import logging
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rljax.learners.online import Online
from rljax.learners.text import TextLearner
from rljax.models import Decoder
from rljax.policies.network import DELAYED
from rljax.types import Metrics, Rollouts, State

log = logging.getLogger("rljax")

_SECOND = "second"  # its part of the state


class Paired(Online):
    """The second model starts as a copy of the policy. A subclass gives its config, and says when each is updated."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        super().__init__(config, assets)
        self.second = TextLearner(self.second_config(config), assets)
        self.second.turns = self.turns

    def second_config(self, config: ConfigDict) -> ConfigDict:
        raise NotImplementedError

    def warn_of_warmup(self, key: str) -> None:
        if self.config[key] >= self.config.steps:
            log.warning(
                f"The policy is not trained until step {self.config[key] + 1} ({key}), which is beyond `steps`."
            )

    def abstract_state(self) -> State:
        return _with_second(super().abstract_state(), self.second.abstract_state())

    def init(self, start: Decoder | None = None) -> State:
        state = super().init(start)
        return _with_second(state, self.second.init(jax.tree.map(jnp.copy, self.model(state))))

    def read_second(self, state: State, batch: Rollouts, *names: str, delayed: bool = False) -> dict[str, np.ndarray]:
        """The second model's outputs for a batch's valid rows."""
        own = _own(state)
        updater = self.second.updater
        with self.turns.updating():
            params = own[DELAYED if delayed else "params"]
            return updater.network.read(params, updater.fixed(own), batch, batch.valid, names, updater.budget)

    def update_second(self, state: State, batch: Rollouts, step: int) -> tuple[State, Metrics]:
        own, metrics = self.second.update(_own(state), batch, step)
        return _with_second(state, own), metrics


def named(prefix: str, metrics: Metrics) -> dict[str, Any]:
    """What is logged of the second model's update."""
    return {f"{prefix}/{name}": metrics[name] for name in ("loss", "grad_norm")}


def _own(state: State) -> State:
    return state[_SECOND] | {"frozen": state["frozen"][_SECOND]}


def _with_second(state: State, own: State) -> State:
    trained = {key: own[key] for key in ("params", "optimizer", DELAYED) if key in own}
    return state | {_SECOND: trained, "frozen": state["frozen"] | {_SECOND: own["frozen"]}}
