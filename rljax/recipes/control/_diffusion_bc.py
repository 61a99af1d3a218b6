"""Behaviour cloning with a diffusion policy."""

import dataclasses

import jax
from jax import Array

from rljax.control import AgentState, Denoising, Experience, Net, Report, Seen, Tree, within


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiffusionBC(Denoising):
    """Chi et al. 2023, "Diffusion Policy", arXiv:2303.04137. A round is one update.

    The denoiser is an MLP or a transformer, where the paper's first choice is a convolutional network, and its weights
    are not averaged. For a history of observations, set `env.frames`.

    With `copies` above 1, it is Mini-Diffuser (Hu et al. 2025, "Train a Multi-Task Diffusion Policy on RLBench-18 in
    One Day with One GPU", arXiv:2505.09430). Copies are rows of a batch that share one vector of features, so they need
    none of that paper's attention masks.

    Attributes:
      batch: the observations of an update.
      copies: how many noised copies of its chunk each is trained with. That costs little beside encoding a picture.
    """

    batch: int = within(256, 1)
    copies: int = within(1, 1)

    online = False
    needs_data = True

    def init(self, key: Array, returns: Array) -> AgentState:
        return {"actor": self.policy_net(key)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        action, plan = self.follow(memory, seen.first, lambda: self.proposals(state["actor"], seen.obs, key)[:, 0])
        return action, plan, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch_key, noise_key = jax.random.split(key)
        batch = experience.chunks(experience.data, batch_key, self.batch, self.model.chunk)

        def loss(actor: Net) -> tuple[Array, Report]:
            return self.denoising_loss(actor, batch.obs, batch.action, noise_key, self.copies).mean(), {}

        actor, report = state["actor"].descend(loss, experience.optimizer)
        return {"actor": actor}, report
