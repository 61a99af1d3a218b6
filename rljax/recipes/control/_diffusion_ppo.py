"""PPO over the denoising steps of a diffusion policy."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages
from rljax.advantages.control import chunk_gae, chunk_members
from rljax.control import AgentState, Denoising, Experience, Net, Report, Seen, Tree, merge_reports, within
from rljax.errors import require
from rljax.losses.control import diffusion_ppo_clip, squared_td_error
from rljax.recipes.control._critics import critic_rounds_warnings


class Decisions(NamedTuple):
    """N chunks that were sampled, and what came of them."""

    obs: Tree
    states: Array  # [N, tuned_steps + 1, chunk, A] the end of each one's path
    carried: Array  # [N, chunk] which of its actions were carried out; none, for a row that is to be left out
    advantages: Array
    returns: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiffusionPPO(Denoising):
    """Ren et al. 2024, "Diffusion Policy Policy Optimization", arXiv:2409.00588, which calls it DPPO.

    It starts from a `diffusion_bc` run. That network stays for the early denoising steps, and a copy is tuned for the
    last. As in the authors' code, `gamma` is the discount of a whole chunk.

    Departures: a step's noise is not clipped at three deviations; batches are drawn with replacement; no limit on the
    KL ends a round's updates; and a time limit bootstraps. So does a chunk that the end of a round cuts off, whose
    other actions are not trained on. The lag of `rollout.overlap` is not corrected for.

    Attributes:
      tuned_steps: how many of the last denoising steps are tuned.
      least_deviation: a floor under the noise of each step, while it explores.
      least_logprob_deviation: the floor under which log-probabilities are taken.
      denoising_discount: multiplies the advantage once for each step that follows.
      first_clip: how far the ratio of the first tuned step may move from 1.
      clip: that of the last.
      lam: GAE's lambda.
      updates: in each round.
      batch: the denoising steps of an update.
      critic_scale: multiplies the learning rate of the critic.
      critic_rounds: in this many first rounds, only the critic learns.
    """

    tuned_steps: int = within(10, 1)
    least_deviation: float = within(0.1, 1e-6)
    least_logprob_deviation: float = within(0.1, 1e-6)
    denoising_discount: float = within(0.99, 0, 1)
    first_clip: float = within(0.01, 0)
    clip: float = within(0.01, 0)
    lam: float = within(0.95, 0, 1)
    updates: int = within(20, 1)
    batch: int = within(4096, 2)
    critic_scale: float = within(10.0, 0)
    critic_rounds: int = within(2, 0)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        steps = self.model.denoising_steps
        require(self.tuned_steps <= steps, f"recipe.agent.tuned_steps must be at most model.denoising_steps, {steps}.")
        length = self.executed or self.model.chunk
        require(not self.online or rollout.length >= length, f"rollout.length must hold a chunk's {length} actions.")

    def _check_config(self, config: ConfigDict) -> None:
        require(
            not config.env.potential or (self.executed or self.model.chunk) == 1,
            f"{type(self).__name__} discounts whole chunks, so env.potential would change its best policy. "
            "Set recipe.agent.executed=1.",
        )

    def _length_warnings(self, rounds: int, env_steps: int) -> list[str]:
        return critic_rounds_warnings(self.critic_rounds, rounds)

    def from_base(self) -> dict[str, str]:
        return {"base": "actor", "actor": "actor"}

    def init(self, key: Array, returns: Array) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        actor = self.policy_net(actor_key)
        return {"base": actor.frozen(), "actor": actor, "critic": Net.of(self.mlp(1), critic_key, self.obs)}

    def paths(self, state: AgentState, obs: Tree, key: Array, explore: bool) -> Array:
        """Samples the states [N, tuned_steps + 1, chunk, A] around the tuned steps. The last, clipped, is the chunk."""
        sampler = dataclasses.replace(self.sampler, least_deviation=self.least_deviation if explore else 0.0)
        early = self.predictor(state["base"], obs)
        late = self.predictor(state["actor"], obs)
        # Halfway between the last frozen step's time and the first tuned one's, so that rounding cannot decide.
        times = self.process.network_time(sampler.times)
        frozen_steps = sampler.steps - self.tuned_steps
        boundary = (times[frozen_steps - 1] + times[frozen_steps]) / 2 if frozen_steps else jnp.inf

        def predict(x: Array, time: Array) -> Array:
            return jax.lax.cond(time[0] < boundary, late, early, x, time)

        first, keys = self.first_noise(key, len(jax.tree.leaves(obs)[0]))
        return sampler.paths(predict, self.process, first, keys).states[:, frozen_steps:]

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        if not explore:
            action, plan = self.follow(
                memory, seen.first, lambda: self.paths(state, seen.obs, key, False)[:, -1].clip(-1, 1)
            )
            return action, plan, {}
        states = self.paths(state, seen.obs, key, True)
        action, plan = self.follow(memory, seen.first, lambda: states[:, -1].clip(-1, 1))
        return action, plan, {"states": states, "place": plan.taken - 1}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        steps = experience.fresh
        assert steps is not None
        values = state["critic"](steps.obs)[..., 0]
        next_values = state["critic"](steps.next_obs)[..., 0]
        carried = chunk_members(steps.extras["place"], steps.valid, length=self.model.chunk)
        flags = steps.terminated, steps.truncated, carried
        estimates, returns = chunk_gae(steps.reward, values, next_values, *flags, gamma=self.gamma, lam=self.lam)
        decisions = Decisions(steps.obs, steps.extras["states"], carried, estimates, returns)
        rows = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), decisions)
        return self.improve(state, rows, experience, key)

    def improve(
        self, state: AgentState, decisions: Decisions, experience: Experience, key: Array
    ) -> tuple[AgentState, Report]:
        """Updates the actor and the critic on random denoising steps of `decisions`, which `state` has sampled."""
        is_used = decisions.carried[:, 0]
        actor_scale = jnp.where(experience.round >= self.critic_rounds, 1.0, 0.0)

        def update(nets: tuple[Net, Net], key: Array) -> tuple[tuple[Net, Net], Report]:
            rows_key, places_key, loss_key = jax.random.split(key, 3)
            rows = jax.random.choice(rows_key, len(is_used), (self.batch,), p=is_used / jnp.maximum(is_used.sum(), 1))
            batch = experience.shared(jax.tree.map(lambda array: array[rows], decisions), 0)
            places = jax.random.randint(places_key, (self.batch,), 0, self.tuned_steps)

            def actor_loss(actor: Net) -> tuple[Array, Report]:
                return self.actor_loss(actor, state["actor"], batch, places, experience, loss_key)

            def critic_loss(critic: Net) -> tuple[Array, Report]:
                errors = squared_td_error(critic(batch.obs)[:, 0], batch.returns)
                return 0.5 * (errors * batch.carried[:, 0]).mean(), {}

            actor, actor_report = nets[0].descend(actor_loss, experience.optimizer, actor_scale)
            critic, critic_report = nets[1].descend(critic_loss, experience.optimizer, self.critic_scale)
            return (actor, critic), merge_reports(actor=actor_report, critic=critic_report)

        nets, report = jax.lax.scan(update, (state["actor"], state["critic"]), jax.random.split(key, self.updates))
        return state | {"actor": nets[0], "critic": nets[1]}, report

    def actor_loss(
        self, actor: Net, old: Net, batch: Decisions, places: Array, experience: Experience, key: Array
    ) -> tuple[Array, Report]:
        """The loss of one tuned step, numbered by `places` [N], of each chunk. A subclass may add a term to it."""
        densities = self.log_densities(actor, batch, places)
        old_densities = self.log_densities(old, batch, places)
        losses = diffusion_ppo_clip(
            densities,
            old_densities,
            batch.carried,
            advantages.whiten(batch.advantages, batch.carried[:, 0]),
            places,
            steps=self.tuned_steps,
            discount=self.denoising_discount,
            first_clip=self.first_clip,
            clip=self.clip,
        )
        return losses.mean(), {"kl": 0.5 * jnp.square(densities - old_densities).mean()}

    def log_densities(self, actor: Net, batch: Decisions, places: Array) -> Array:
        """That of each number [N, chunk, A] that the tuned step `places` [N] led to."""
        sampler = dataclasses.replace(self.sampler, least_deviation=self.least_logprob_deviation)
        times = jnp.asarray(sampler.times[-self.tuned_steps - 1 :])
        rows = jnp.arange(len(places))
        predict = self.predictor(actor, batch.obs)
        step = sampler.transition(predict, self.process, batch.states[rows, places], times[places], times[places + 1])
        return step.log_density(batch.states[rows, places + 1])
