"""Learning from real episodes and a wrong simulator together."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control import AgentState, Experience, Net, Report, Transitions, Tree, merge_reports, within
from rljax.control.keys import spare_key
from rljax.errors import require
from rljax.losses.control import squared_td_error
from rljax.recipes.control.demonstrations._rlpd import RLPD

_LARGEST_LOGIT = 4.0  # the authors' two outputs are each within 2 of zero
_LEAST_GAP = 1e-30


@dataclasses.dataclass(frozen=True, kw_only=True)
class H2O(RLPD):
    """Niu et al. 2022, "When to Trust Your Simulator", arXiv:2206.13464.

    The environment is a simulator with wrong dynamics, and `data.path` has episodes of the real system. It is `SAC` on
    both. Two classifiers estimate how much likelier each transition is in reality than in the simulator. That ratio,
    up to 1, weights a simulated transition's error. A penalty lowers the simulated values most where the gap between
    the dynamics is largest, and raises the real ones. `eval/score` is the simulator's, unless `eval.args` make that
    real. Without `data.path` it records episodes in the simulator itself, and so there is no gap to find.

    The classifiers have no dropout, and read the change in the observation in place of the next one. They are updated
    once in each round. The noise with which the gap is estimated has the deviation of the batch's real observations,
    where the authors take that of all the data.

    Attributes:
      penalty: its weight.
      samples: the gap is a mean over so many noisy copies of the next observation.
      input_noise: the deviation of the noise on the classifiers' inputs as they learn. The simulator's errors must be
        larger than this, in the units of the observations, to be found.
    """

    updates: int = 1
    critics: int = 2
    layer_norm: bool = False
    entropy_scale: float = 1.0
    backup_entropy: bool = False
    n_steps: int = dataclasses.field(default=1, init=False)  # not a setting here: a ratio is of one step
    penalty: float = within(0.01, 0)
    samples: int = within(10, 1)
    input_noise: float = within(0.1, 0)

    @property
    def _simulated(self) -> int:
        """How many of a batch's transitions are the simulator's. They come first."""
        return self.batch - round(self.data_share * self.batch)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(
            0 < self._simulated < self.batch,
            "H2O needs both real and simulated transitions in a batch, so recipe.agent.data_share cannot be 0 or 1.",
        )
        require(
            not any(array.image_axes for array in self.spec.arrays),
            "H2O's classifiers compare the dynamics of vectors of numbers, and this environment has images.",
        )

    def init(self, key: Array, returns: Array) -> AgentState:
        module = _Classifiers(self.mlp(1, gain=0.01), self.mlp(1, gain=0.01))
        classifiers = Net.of(module, spare_key(key), self.obs, self.action, self.obs)
        return super().init(key, returns) | {"classifiers": classifiers}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch_key, noise_key, agent_key = jax.random.split(key, 3)
        batch = self.sample(experience, batch_key)
        clean = (batch.obs, batch.action, batch.next_obs)
        inputs = _noisy(clean, jax.tree.map(lambda _: self.input_noise, clean), noise_key)

        def loss(classifiers: Net) -> tuple[Array, Report]:
            return self._cross_entropy(*classifiers(*inputs)), {}

        classifiers, own_report = state["classifiers"].descend(loss, experience.optimizer)
        state, report = super().learn(state | {"classifiers": classifiers}, experience, agent_key)
        totals = merge_reports(sac=report, classifiers=own_report)
        del totals["losses/sac"]
        return state, totals

    def _cross_entropy(self, prior: Array, log_ratio: Array) -> Array:
        """The sum of both classifiers' losses, from their outputs [batch]. Each source counts equally."""
        logits = jnp.stack([prior, prior + log_ratio])  # that a pair is real, and that a whole transition is
        simulated, real = jnp.split(logits, [self._simulated], 1)
        return (jax.nn.softplus(simulated).mean(1) + jax.nn.softplus(-real).mean(1)).sum()

    def critic_loss(
        self, state: AgentState, critic: Net, batch: Transitions, targets: Array, key: Array
    ) -> tuple[Array, Report]:
        count = self._simulated
        simulated = jax.tree.map(lambda array: array[:count], batch)
        _, log_ratio = state["classifiers"](simulated.obs, simulated.action, simulated.next_obs)
        weights = jnp.exp(log_ratio).clip(max=1)
        deviations = jax.tree.map(lambda array: array[count:].std(0), batch.obs)
        gaps = self._gaps(state["classifiers"], simulated, deviations, key)

        q = critic(batch.obs, batch.action)[..., 0]
        errors = squared_td_error(q, targets)
        fit = (weights * errors[:, :count]).mean(1) + errors[:, count:].mean(1)
        penalty = jax.nn.logsumexp(q[:, :count] + jnp.log(gaps / gaps.sum()), 1) - q[:, count:].mean(1)
        report = {"q": q.mean(), "simulated_weight": weights.mean(), "dynamics_gap": gaps.mean()}
        return (fit + self.penalty * penalty).sum(), report

    def _gaps(self, classifiers: Net, steps: Transitions, deviations: Tree, key: Array) -> Array:
        """The estimates [N] of the KL divergence of the simulator's next observation from the real one."""
        inputs = (steps.obs, steps.action, steps.next_obs)
        obs, action, next_obs = jax.tree.map(lambda array: array[:, None].repeat(self.samples, 1), inputs)
        _, log_ratios = classifiers(obs, action, _noisy(next_obs, deviations, key))
        return jnp.maximum(-log_ratios.mean(1), _LEAST_GAP)


class _Classifiers(nn.Module):
    """Gives the logit that an observation and an action are real, and what the next observation adds to it.

    By Bayes' rule, the second is the log of the ratio of the real dynamics to the simulator's.
    """

    of_pair: nn.Module
    of_transition: nn.Module

    def __call__(self, obs: Tree, action: Array, next_obs: Tree) -> tuple[Array, Array]:
        changes = jax.tree.leaves(jax.tree.map(jnp.subtract, next_obs, obs))
        outputs = jnp.concatenate([self.of_pair(obs, action), self.of_transition(obs, action, *changes)], -1)
        prior, log_ratio = jnp.unstack(_LARGEST_LOGIT * jnp.tanh(outputs), axis=-1)
        return prior, log_ratio


def _noisy(arrays: Tree, deviations: Tree, key: Array) -> Tree:
    leaves, structure = jax.tree.flatten(arrays)
    keys = jax.tree.unflatten(structure, list(jax.random.split(key, len(leaves))))

    def add(array: Array, deviation: Array, key: Array) -> Array:
        return array + deviation * jax.random.normal(key, array.shape)

    return jax.tree.map(add, arrays, deviations, keys)
