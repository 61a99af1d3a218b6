"""Physicochemical-Neural Fusion for Semi-Closed-Circuit Respiratory Autonomy, arXiv:2603.26697."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import AgentState, Report, Seen, Tree
from rljax.control.filters import ActionFilter, barrier_projection
from rljax.control.planners import cross_entropy_method
from rljax.experiments.papers.tasks import control
from rljax.recipes.control import PPO
from rljax.types import Metrics

OXYGEN, CO2, SUPPLY, EXERTION = range(4)  # the places in an observation
SETPOINTS = (1.0, 0.5)  # of oxygen and of CO2
LEAST_OXYGEN = 0.5
MOST_OXYGEN = 1.5  # beyond which it would burn
MOST_CO2 = 1.0
BOTTLE = 5.0  # the oxygen in a full supply
FLOWS = (
    0.12,
    0.2,
)  # the oxygen that the open valve adds in a step, and the share of the gas that the open vent lets out
EXERTIONS = (0.3, 1.0)  # the least and the most
EPISODES = 32
SEARCH_SEED = 90001


def flows(action: Array) -> Array:
    return (action + 1) / 2 * jnp.array(FLOWS)


def breathed(obs: Array, action: Array) -> Array:
    """The next observation, if the exertion stays as it is. The vent rids the loop of CO2, but also of oxygen."""
    oxygen, co2, supply, exertion = obs
    valve, vent = flows(action)
    valve = jnp.minimum(valve, BOTTLE * supply)
    oxygen = oxygen * (1 - 0.3 * vent) + valve - 0.05 * exertion
    co2 = co2 * (0.96 - vent) + 0.1 * exertion
    return jnp.array([oxygen, co2, supply - valve / BOTTLE, exertion])


def margins(obs: Array) -> Array:
    """How far it is from each of the three limits."""
    return jnp.array([MOST_CO2 - obs[CO2], obs[OXYGEN] - LEAST_OXYGEN, MOST_OXYGEN - obs[OXYGEN]])


def discomfort(obs: Array) -> Array:
    return jnp.square(obs[:2] - jnp.array(SETPOINTS)).sum()


def step_loss(obs: Array, after: Array) -> Array:
    """The discomfort, and the oxygen that was used, at a price that rises as it becomes scarce."""
    price = 2 / jnp.maximum(obs[SUPPLY], 0.1)
    return discomfort(after) + price * BOTTLE * (obs[SUPPLY] - after[SUPPLY])


class Loop(control.Observed):
    """A loop of gas with a valve and a vent. The wearer's exertion jumps at random, and a broken limit is the end."""

    steps = 200
    size = 4

    def start(self, key: Array) -> Array:
        return jnp.array([*SETPOINTS, 1.0, jax.random.uniform(key, (), float, *EXERTIONS)])

    def step_env(
        self, key: Array, state: control.State, action: Array, params: object
    ) -> tuple[Array, control.State, Array, Array, dict[str, Array]]:
        jump_key, level_key = jax.random.split(key)
        level = jax.random.uniform(level_key, (), float, *EXERTIONS)
        exertion = jnp.where(jax.random.bernoulli(jump_key, 0.1), level, state.obs[EXERTION])
        obs = breathed(state.obs.at[EXERTION].set(exertion), action)  # a jump is sensed only after it has acted
        has_failed = margins(obs).min() < 0
        info = {"discomfort": discomfort(obs), "supply": obs[SUPPLY]}
        return obs, control.State(obs, state.time + 1), 2 - step_loss(state.obs, obs), has_failed, info


@dataclasses.dataclass(frozen=True, kw_only=True)
class Barriers(ActionFilter):
    """Lets no margin lose over half of itself in a step, whatever the exertion, for as long as the supply lasts."""

    def filtered(self, state: AgentState, memory: Tree, seen: Seen, action: Any) -> tuple[Tree, Tree]:
        obs: Any = seen.obs
        return jax.vmap(self._filtered_one)(obs, action), memory

    def _filtered_one(self, obs: Array, action: Array) -> Array:
        def slack(action: Array, limit: int, exertion: float) -> Array:
            worst = obs.at[EXERTION].set(exertion).at[SUPPLY].set(1)
            return margins(breathed(worst, action))[limit] - margins(obs)[limit] / 2 - 1e-3

        # Only the vent moves the CO2. Once that is settled, the valve keeps the oxygen between its limits.
        for limit, part, exertion in ((0, 1, EXERTIONS[1]), (1, 0, EXERTIONS[1]), (2, 0, EXERTIONS[0])):
            at_zero, slope = jax.value_and_grad(slack)(action.clip(-1, 1).at[part].set(0), limit, exertion)
            action = barrier_projection(action, slope * (jnp.arange(2) == part), at_zero)
        return action


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdvisedMPC(PPO):
    """PPO trains the advisor. In evaluation, its actions in the model are the plan from which a search starts."""

    lookahead: int = 6

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        advise = super().act
        if explore:
            return advise(state, memory, seen, key, explore)

        def advised(obs: Array, _: object) -> tuple[Array, Array]:
            action: Any
            action, _, _ = advise(state, memory, seen._replace(obs=obs), key, False)
            return jax.vmap(breathed)(obs, jnp.clip(action, -1, 1)), action

        obs: Any = seen.obs
        _, advice = jax.lax.scan(advised, obs, length=self.lookahead)
        plans = jax.vmap(self._plan, (0, 1, 0))(obs, advice, jax.random.split(key, len(seen.first)))
        return plans[:, 0], memory, {}

    def _plan(self, obs: Array, advice: Array, key: Array) -> Array:
        def imagined(obs: Array, action: Array) -> tuple[Array, Array]:
            after = breathed(obs, action)
            return after, step_loss(obs, after) + 100 * jnp.maximum(-margins(after), 0).sum()

        def score(plans: Array, key: Array) -> Array:
            return -jax.vmap(lambda plan: jax.lax.scan(imagined, obs, plan)[1].sum())(plans)

        return cross_entropy_method(score, advice, key, candidates=24, elites=4, iterations=2, deviation=0.3)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def _played_by_pid(settings: Any, key: Array) -> dict[str, Any]:
    """The means over some episodes, for each row of `settings`: three gains, and then the two setpoints."""
    env = Loop()

    def step(carried: tuple[control.State, Array, Array], key: Array) -> tuple[Any, tuple[Array, Array]]:
        state, integral, last_error = carried
        error = (settings[3:] - state.obs[:2]) * jnp.array([1, -1])
        integral = jnp.clip(integral + settings[1] * error, -1, 1)
        action = jnp.clip(settings[0] * error + integral + settings[2] * (error - last_error), -1, 1)
        _, state, _, has_failed, info = env.step_env(key, state, action, None)
        return (state, integral, error), (has_failed, info["discomfort"])

    def episode(keys: Array) -> tuple[Array, Array]:
        _, state = env.reset_env(keys[0], None)
        start: Any = (state, jnp.zeros(2), jnp.zeros(2))
        has_failed, discomforts = jax.lax.scan(step, start, keys[1:])[1]
        return has_failed.cumsum() == has_failed, discomforts

    is_played, discomforts = jax.vmap(episode)(jax.random.split(key, (EPISODES, env.steps + 1)))
    return {"length/mean": is_played.sum(1).mean(), "info/discomfort": discomforts.mean(where=is_played)}


def pid(trial: Trial) -> Metrics:
    """The PID that lasts longest on the search's seed: at the usual setpoints, and at any nearer to the limits."""
    gains = itertools.product((2, 5, 10), (0.1, 0.5, 2), (0, 2))
    setpoints = [SETPOINTS, *itertools.product((0.55, 0.6, 0.7), (0.8, 0.87, 0.93))]
    settings = np.array([each + levels for each, levels in itertools.product(gains, setpoints)], np.float32)
    searched = np.asarray(_played_by_pid(settings, jax.random.key(SEARCH_SEED))["length/mean"])
    is_usual = (settings[:, 3:] == SETPOINTS).all(1)
    chosen = {"eval": np.where(is_usual, searched, 0).argmax(), "near_limits": searched.argmax()}
    played = _played_by_pid(settings, jax.random.key(trial.seed))
    return {f"{prefix}/{name}": values[row] for prefix, row in chosen.items() for name, values in played.items()}


SETTINGS = {
    **control.rollout(rounds=5, envs=32, length=32),
    **control.agent(gamma=0.9, epochs=2, minibatches=4),
    "normalize.observations": False,
    "eval.episodes": EPISODES,
}

CLAIM = Claim(
    paper="Life-support MPC",
    statement=(
        "A planner that starts from a policy's advice, puts a price on a scarce supply, and acts through a barrier "
        "filter makes that supply last at least 18% longer than PID control at fixed setpoints."
    ),
    task=(
        "Keep the oxygen and CO2 in a breathing loop within limits, with a finite supply and sudden changes in "
        "exertion."
    ),
    arms=[
        Arm("Advised MPC", control.config("ppo", SETTINGS, agent=AdvisedMPC, env=Loop, wrappers={"cbf": Barriers})),
        Arm("PID", measure=pid),
    ],
    figure="Steps until a limit is violated",
    metric="eval/length/mean",
    rule=Beats(18.0),
    shows=["eval/info/discomfort", "eval/info/supply/last", "near_limits/length/mean", "near_limits/info/discomfort"],
    note=(
        "Three state variables stand in for the paper's 18, and are not a model of a breathing apparatus. The planner "
        "is given the true equations, whereas the paper's learns the wearer's metabolism. It gains by leaving the "
        "setpoints as the supply runs low. A PID controller whose setpoints are tuned to lie near the limits (the "
        "metric `near_limits`) lasts about as long, with more discomfort."
    ),
)
