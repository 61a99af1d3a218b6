"""Behaviour cloning."""

import dataclasses
from typing import Any

from jax import Array

from rljax.control.agent import Agent, Net, Report, Seen, within
from rljax.control.networks.small import Policy
from rljax.control.replay import Experience
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class BC(Agent):
    """Makes the recorded actions likely (Pomerleau 1988). A round is one update."""

    batch: int = within(256, 1)

    online = False
    needs_data = True

    def init(self, key: Array, returns: Array) -> State:
        policy = Policy(self.mlp(self.spec.actions, gain=0.01), self.spec.discrete, bounded=True)
        return {"actor": Net.of(policy, key, self.obs)}

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        policy = state["actor"](seen.obs)
        return policy.sample(key) if explore else policy.mode(), memory, {}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        actor, report = self.imitate(
            state["actor"], experience.sample(experience.data, key, self.batch), 1.0, experience
        )
        return {"actor": actor}, report

    def imitate(self, actor: Net, batch: Transitions, weights: Any, experience: Experience) -> tuple[Net, Report]:
        def loss(actor: Net) -> tuple[Array, Report]:
            policy = actor(batch.obs)
            return -(weights * policy.logprob(batch.action)).mean(), {"entropy": policy.entropy().mean()}

        return actor.descend(loss, experience.optimizer)
