"""Hierarchical implicit Q-learning, and OTA, whose upper level takes several steps as one."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.control import advantage_weights
from rljax.control import AgentState, Experience, Net, Report, Seen, Tree, merge_reports, within
from rljax.control.goals import Futures, action_free_value_loss, with_goal, without_goal
from rljax.control.keys import spare_key
from rljax.control.networks import Ensemble, Policy
from rljax.control.successors import on_sphere
from rljax.losses.control import behaviour_cloning
from rljax.recipes.control._bc import BC
from rljax.recipes.control.goals._gcbc import ValuingGoals


class _Values(nn.Module):
    """From observations [N] to two values [2, N], and the codes [N, D] through which alone those know the goal."""

    encoder: nn.Module
    heads: nn.Module

    def __call__(self, obs: Tree) -> tuple[Array, Array]:
        codes = on_sphere(self.encoder(obs))
        return self.heads(without_goal(obs), codes)[..., 0], codes


@dataclasses.dataclass(frozen=True, kw_only=True)
class HIQL(ValuingGoals, BC):
    """Park et al. 2023, "HIQL: Offline Goal-Conditioned RL with Latent States as Actions", arXiv:2307.11949.

    An upper policy chooses the code of a subgoal, and a lower one chooses an action towards it. Both imitate the data,
    weighted by how much one value rises. It follows the authors' later code, in OGBench, except that the lower policy's
    deviation is learned, and that the upper one does not explore.
    The lower policy's mean and the defaults differ from OGBench's as `GCBC`'s do. Only the value trains the codes,
    whereas for images OGBench lets the lower policy train them too.

    Attributes:
      subgoal_steps: how far ahead a subgoal lies.
      code_size: the numbers of a subgoal's code.
      expectile: of the value's targets.
      beta: both policies imitate with the weight `exp(beta * advantage)`, up to 100.
      polyak: the share of the way that the target values move after each update.
      random_policy_goals: the share of the upper policy's goals that are any recorded state's, and not a later one of
        the same episode. OGBench takes 0.5 where episodes are shorter than the way to a goal.
    """

    subgoal_steps: int = within(25, 1)
    code_size: int = within(10, 1)
    expectile: float = within(0.7, 0, 1)
    beta: float = within(3.0, 0)
    polyak: float = within(0.005, 0, 1)
    random_policy_goals: float = within(0.0, 0, 1)

    def init(self, key: Array, returns: Array) -> AgentState:
        value_key, upper_key, actor_key = jax.random.split(key, 3)
        policy = Policy(self.mlp(self.spec.actions, gain=0.01), self.spec.action, bounded=True)
        return {
            "value": self._values(value_key),
            "upper": Net.of(self.mlp(self.code_size, gain=0.01), upper_key, self.obs),
            "actor": Net.of(policy, actor_key, self.obs, jnp.zeros((1, self.code_size))),
        }

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        policy = state["actor"](without_goal(seen.obs), on_sphere(state["upper"](seen.obs)))
        return policy.sample(key) if explore else policy.mode(), memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch_key, value_key, upper_key = jax.random.split(key, 3)
        futures = self.futures(experience, batch_key, self.batch)
        upper, upper_report = self._update_upper(state, futures, upper_key)
        actor, actor_report = self._update_lower(state, futures)
        values, reports = self._update_values(state, futures, value_key)
        state = state | values | {"upper": upper, "actor": actor}
        return state, merge_reports(upper=upper_report, actor=actor_report, **reports)

    def _values(self, key: Array) -> Net:
        module = _Values(self.mlp(self.code_size, layer_norm=True), Ensemble(self.mlp(1, layer_norm=True), 2))
        return Net.of(module, key, self.obs, target=True)

    def _update_values(self, state: AgentState, futures: Futures, key: Array) -> tuple[AgentState, dict[str, Report]]:
        value, report = self._backed_up(state["value"], futures, key, 1)
        return {"value": value}, {"value": report}

    def _backed_up(self, value: Net, futures: Futures, key: Array, stride: int) -> tuple[Net, Report]:
        """Updates a value for which `stride` steps, or fewer if the goal or the episode's end comes first, are one."""
        goals, ahead = self.value_goals(futures, key)
        obs = with_goal(futures.steps.obs, goals)
        delayed, _ = value.target(obs)
        next_obs = futures.obs(jnp.minimum(ahead, futures.left).clip(1, stride))
        next_delayed, _ = value.target(with_goal(next_obs, goals))

        def loss(value: Net) -> tuple[Array, Report]:
            values, _ = value(obs)
            losses = action_free_value_loss(
                values, delayed, next_delayed, ahead == 0, gamma=self.gamma, expectile=self.expectile
            )
            return losses.mean(), {"value": values.mean()}

        value, report = value.descend(loss, futures.experience.optimizer)
        return value.followed(self.polyak), report

    def _upper_value(self, state: AgentState) -> Net:
        return state["value"]

    def _weights(self, value: Net, before: Tree, after: Tree, goals: Array) -> Array:
        """How much a move between two observations [N] is imitated."""
        values_before, _ = value(with_goal(before, goals))
        values_after, _ = value(with_goal(after, goals))
        return advantage_weights(values_after.mean(0), values_before.mean(0), beta=self.beta)

    def _update_upper(self, state: AgentState, futures: Futures, key: Array) -> tuple[Net, Report]:
        ahead_key, mixing_key = jax.random.split(key)
        obs = futures.steps.obs
        goals, ahead = futures.mixed(mixing_key, futures.uniform(ahead_key), random=self.random_policy_goals)
        to_subgoal = jnp.minimum(ahead, futures.left).clip(max=self.subgoal_steps)
        weights = self._weights(self._upper_value(state), obs, futures.obs(to_subgoal), goals)
        _, codes = state["value"](with_goal(obs, futures.goal(to_subgoal)))

        def loss(upper: Net) -> tuple[Array, Report]:  # a Gaussian's, of deviation 1
            return (weights * jnp.square(upper(with_goal(obs, goals)) - codes).sum(-1)).mean() / 2, {}

        return state["upper"].descend(loss, futures.experience.optimizer)

    def _update_lower(self, state: AgentState, futures: Futures) -> tuple[Net, Report]:
        steps = futures.steps
        subgoals = futures.goal(futures.left.clip(max=self.subgoal_steps))
        weights = self._weights(state["value"], steps.obs, steps.next_obs, subgoals)
        _, codes = state["value"](with_goal(steps.obs, subgoals))

        def loss(actor: Net) -> tuple[Array, Report]:
            policy = actor(without_goal(steps.obs), codes)
            return behaviour_cloning(policy.logprob(steps.action), weights).mean(), {"entropy": policy.entropy().mean()}

        return state["actor"].descend(loss, futures.experience.optimizer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OTA(HIQL):
    """Ahn et al. 2025, "Option-aware Temporally Abstracted Value for Offline Goal-Conditioned RL", arXiv:2505.12737.

    It is HIQL whose upper policy has a value of its own. For that value, several recorded steps are one option, with
    one cost and one discount, so it still tells subgoals apart where the goal is far away. It is written from the
    paper's description. An option costs 1 unless it begins at the goal, so that an option of one step is HIQL's.

    Attributes:
      option_steps: the steps of an option. It ends sooner at the goal.
    """

    option_steps: int = within(5, 1)

    def init(self, key: Array, returns: Array) -> AgentState:
        return super().init(key, returns) | {"option_value": self._values(spare_key(key))}

    def _update_values(self, state: AgentState, futures: Futures, key: Array) -> tuple[AgentState, dict[str, Report]]:
        values, reports = super()._update_values(state, futures, key)
        value, report = self._backed_up(state["option_value"], futures, key, self.option_steps)
        report["option_value"] = report.pop("value")
        return values | {"option_value": value}, reports | {"option_value": report}

    def _upper_value(self, state: AgentState) -> Net:
        return state["option_value"]
