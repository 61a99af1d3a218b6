"""Scalable Multi-Task Reinforcement Learning for Generalizable Spatial Intelligence in Visuomotor Agents."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Net, Report, Tree
from rljax.experiments.papers.tasks import control, marked_balls
from rljax.losses.control import behaviour_cloning
from rljax.recipes.control import PPO


def matching(obs: Any) -> Array:
    """An input layer: how like the marked object each cell of the view is, by a learned measure, and if it is taken."""
    query = nn.Dense(len(marked_balls.CHANNELS))(marked_balls.marked(obs))
    cells = [jnp.einsum("...ijc,...c->...ij", obs["view"], query), obs["view"].sum(-1)]
    return jnp.concatenate([each.reshape(*query.shape[:-1], -1) for each in cells], -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossView(PPO):
    """The network of both arms."""

    def input_layer(self) -> Callable[..., Array]:
        return matching


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clone(CrossView):
    """Behaviour cloning of that network's policy. Its critic is left as it began."""

    batch: int = 128

    online = False
    needs_data = True

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch = experience.sample(experience.data, key, self.batch)

        def loss(net: Net) -> tuple[Array, Report]:
            _, policy, _ = net((), batch.obs, batch.ended)
            return behaviour_cloning(policy.logprob(batch.action), 1.0).mean(), {}

        net, report = state["net"].descend(loss, experience.optimizer)
        return {"net": net}, report


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuned(CrossView):
    """PPO from the clone, with a KL divergence from it in the loss."""

    kl_coef: float = 0.2

    def from_base(self) -> dict[str, str]:
        return {"net": "net", "clone": "net"}

    def init(self, key: Array, returns: Array) -> AgentState:
        state = super().init(key, returns)
        return state | {"clone": state["net"].frozen()}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        fresh: Any = experience.fresh
        _, cloned, _ = state["clone"]((), fresh.obs, fresh.ended)
        fresh = fresh._replace(extras=fresh.extras | {"cloned": cloned.logits})
        learned, report = super().learn(state, dataclasses.replace(experience, fresh=fresh), key)
        return state | learned, report

    def loss(self, net: Net, memory: Tree, batch: Any) -> tuple[Array, Report]:
        loss, report = super().loss(net, memory, batch)
        _, policy, _ = net(memory, batch.obs, batch.first)
        logprobs = jax.nn.log_softmax(policy.logits)
        kl = (jnp.exp(logprobs) * (logprobs - jax.nn.log_softmax(batch.extras["cloned"]))).sum(-1).mean()
        return loss + self.kl_coef * kl, report | {"kl_from_clone": kl}


SHARED = {"steps": 5, "eval.explore": True, "eval.episodes": 512, "normalize.observations": False}
CLONING = SHARED | control.rollout(rounds=200) | control.agent(minibatches=1) | {"normalize.rewards": False}
TUNING = SHARED | control.rollout(rounds=16, envs=64, length=16) | control.agent(gamma=0.9, epochs=2, minibatches=4)
DATA = {"data.path": control.recording(marked_balls.Fetcher, marked_balls.MarkedBalls, 100, {})}
CLONE = Arm("Clone", control.config("ppo", CLONING, agent=Clone, env=marked_balls.MarkedBalls), uses=DATA)
TUNED = control.config("ppo", TUNING, agent=Tuned, env=marked_balls.MarkedBalls)

CLAIM = Claim(
    paper="Cross-view goal RL",
    statement=(
        "PPO on many generated tasks, whose target is marked in another camera view, makes a cloned policy succeed "
        "more often in unseen worlds."
    ),
    task=(
        "In an xminigrid room with three balls, pick up the one that is marked in a rotated overhead image. The data "
        "are 100 episodes of a script, followed by 82,000 online steps."
    ),
    arms=[Arm("Clone and PPO", TUNED, uses={"needs.base.path": CLONE}), CLONE],
    figure="Success rate in newly generated rooms",
    rule=Beats(0.1),
    shows=["start/score", "train/kl_from_clone"],
    note=(
        "As in the paper, the baseline is the cloned policy, which gets no online steps. A grid stands in for "
        "Minecraft, and a script for human play. The balls differ in colour, so matching the two views needs no "
        "geometry. Transfer to other games and to a robot is not tested. This follows the paper's description, because "
        "its repository has no code."
    ),
)
