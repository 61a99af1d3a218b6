"""Behaviour cloning."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike

from rljax.control import ACTION_KINDS, Agent, AgentState, Experience, Net, Report, Seen, Transitions, Tree, within
from rljax.control.networks import Distribution, Policy
from rljax.losses.control import behaviour_cloning


@dataclasses.dataclass(frozen=True, kw_only=True)
class BC(Agent):
    """Makes the recorded actions likely (Pomerleau 1988). A round is one update.

    Attributes:
      batch: the transitions of an update.
    """

    batch: int = within(256, 1)

    online = False
    needs_data = True
    action_kinds = ACTION_KINDS

    def init(self, key: Array, returns: Array) -> AgentState:
        policy = Policy(self.mlp(self.spec.actions, gain=0.01), self.spec.action, bounded=True)
        return {"actor": Net.of(policy, key, self.obs)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        policy = state["actor"](seen.obs)
        action = policy.sample(key) if explore else policy.mode()
        return action, memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch = experience.sample(experience.data, key, self.batch)
        actor, report = self.imitate(state["actor"], batch, 1.0, experience)
        return {"actor": actor}, report

    def imitate(self, actor: Net, batch: Transitions, weights: ArrayLike, experience: Experience) -> tuple[Net, Report]:
        """Updates the actor once towards the batch's actions, each counted by its weight."""

        def loss(actor: Net[Distribution]) -> tuple[Array, Report]:
            policy = actor(batch.obs)
            return behaviour_cloning(policy.logprob(batch.action), weights).mean(), {"entropy": policy.entropy().mean()}

        return actor.descend(loss, experience.optimizer)
