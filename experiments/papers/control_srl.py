"""Overcoming Slow Decision Frequencies in Continuous Control: Model-Based Sequence Reinforcement Learning.

arXiv:2410.08979.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.control import soft_q_target
from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Net, Report, Seen, Transitions, Tree
from rljax.control.dynamics import Dynamics
from rljax.control.networks import Gaussian, dense
from rljax.experiments.papers.tasks import control
from rljax.losses.control import sac_actor, sac_temperature
from rljax.recipes.control import SAC

INTERVALS = (1, 2, 4, 8)  # the steps between observations. An evaluation's episodes take them in turn.
LONGEST = max(INTERVALS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Repeating(SAC):
    """SAC, which is evaluated on observing only now and then. It repeats its action in between."""

    training_interval = 1

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros((count, LONGEST, self.spec.actions)), jnp.zeros(count, int)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        sequence, time = memory
        time = jnp.where(seen.first, 0, time + 1)
        interval = self.training_interval if explore else jnp.resize(jnp.array(INTERVALS), time.shape)
        place = time % interval
        sequence = jnp.where((place == 0)[:, None, None], self.sequence(state, seen, key, explore), sequence)
        return sequence[jnp.arange(len(place)), place], (sequence, time), {}

    def sequence(self, state: AgentState, seen: Seen, key: Array, explore: bool) -> Array:
        """The next actions [E, LONGEST, A]."""
        action, _, _ = super().act(state, (), seen, key, explore)
        return jnp.asarray(action)[:, None].repeat(LONGEST, 1)


class Emitter(nn.Module):
    """One step of a GRU, which reads the last action, and gives the next with its log-probability."""

    @nn.compact
    def __call__(self, before: tuple[Array, Array], key: Array, spread: Array) -> tuple[Any, tuple[Array, Array]]:
        hidden, action = before
        hidden, _ = nn.GRUCell(hidden.shape[-1])(hidden, action)
        policy = Gaussian.from_outputs(dense(2 * action.shape[-1], 0.01)(hidden))
        sampled, logprobs = policy.squashed(key)
        action = jnp.where(spread, sampled, jnp.tanh(policy.mean))
        return (hidden, action), (action, logprobs)


class SequenceActor(nn.Module):
    """From observations [N] and keys [J] to actions [J, N, A] and their log-probabilities [J, N]."""

    encoder: nn.Module
    actions: int

    @nn.compact
    def __call__(self, obs: Array, keys: Array, spread: Array) -> tuple[Array, Array]:
        emit = nn.scan(Emitter, variable_broadcast="params", split_rngs={"params": False}, in_axes=(0, nn.broadcast))
        _, outputs = emit()((self.encoder(obs), jnp.zeros((len(obs), self.actions))), keys, spread)
        return outputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class SRL(Repeating):
    """The actor gives a sequence. The critic judges each of its actions in the state that a model predicts for it."""

    training_interval = LONGEST

    @property
    def dynamics(self) -> Dynamics:
        return Dynamics(self.spec, members=1, widths=tuple(self.model.widths))

    def init(self, key: Array, returns: Array) -> AgentState:
        sac_key, actor_key, model_key = jax.random.split(key, 3)
        module = SequenceActor(self.mlp(self.model.widths[-1]), self.spec.actions)
        actor = Net.of(module, actor_key, self.obs, key[None], jnp.array(True))
        return super().init(sac_key, returns) | {"actor": actor, "dynamics": self.dynamics.init(model_key)}

    def sequence(self, state: AgentState, seen: Seen, key: Array, explore: bool) -> Array:
        actions, _ = state["actor"](seen.obs, jax.random.split(key, LONGEST), jnp.array(explore))
        random = jax.random.uniform(key, actions.shape, minval=-1)
        return jnp.where(explore & (seen.env_steps < self.warmup), random, actions).swapaxes(0, 1)

    def targets(self, state: AgentState, critic: Net, batch: Transitions, key: Array) -> Array:
        (action,), (logprobs,) = state["actor"](batch.next_obs, key[None], jnp.array(True))
        next_q = critic.target(batch.next_obs, action)[..., 0].min(0)
        return soft_q_target(batch.reward, batch.extras["discount"], next_q, logprobs, self.alpha(state))

    def improve(
        self, state: AgentState, obs: Tree, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[AgentState, dict[str, Report]]:
        batch_key, action_key, rollout_key = jax.random.split(key, 3)
        model, _ = self.dynamics.update(state["dynamics"], self.sample(experience, batch_key), experience.optimizer)

        def actor_loss(actor: Net) -> tuple[Array, Report]:
            actions, logprobs = actor(obs, jax.random.split(action_key, LONGEST), jnp.array(True))
            taken = jax.lax.stop_gradient(actions)
            between = self.dynamics.rollout(model, obs, lambda _, time, key: taken[time], rollout_key, LONGEST).obs
            q = state["critic"](between, actions)[..., 0].min(0)
            return sac_actor(logprobs.ravel(), q.ravel(), self.alpha(state)).mean(), {"entropy": -logprobs.mean()}

        actor, report = state["actor"].descend(actor_loss, experience.optimizer)

        def alpha_loss(log_alpha: Net) -> tuple[Array, Report]:
            return sac_temperature(jnp.exp(log_alpha()), report["entropy"], target_entropy=-self.spec.actions), {}

        log_alpha, _ = state["log_alpha"].descend(alpha_loss, experience.optimizer)
        return state | {"actor": actor, "log_alpha": log_alpha, "dynamics": model}, {"actor": report}


SETTINGS = control.OFF_POLICY | control.rollout(rounds=250) | control.agent(gamma=0.9, batch=32, polyak=0.05)

CLAIM = Claim(
    paper="SRL (action sequences)",
    statement=(
        "When observations are infrequent, an actor that learns action sequences, with a model to fill in the states "
        "between them, loses less than SAC does by repeating its action."
    ),
    task="Move a point to a goal, observing every 1, 2, 4 or 8 steps, after 2,500 steps of training.",
    arms=[
        Arm("SRL", control.config("sac", SETTINGS, agent=SRL, env=control.Reach)),
        Arm("SAC", control.config("sac", SETTINGS, agent=Repeating, env=control.Reach)),
    ],
    figure="Return, averaged over the four intervals",
    rule=Beats(1.0),
    note=(
        "The average stands in for the paper's area under the curve over intervals. A sequence starts from a zero "
        "action, and not from the last action taken. The model is probabilistic and has no target network. SAC is "
        "trained on every step's observation, so this does not compare with SAC trained at a low frequency."
    ),
)
