"""Hindsight Experience Replay, arXiv:1707.01495."""

import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control.goals import Hindsight
from rljax.experiments.papers.tasks import control

BITS = 15
Goals = dict[str, Array]


class BitFlipping(environment.Environment):
    """An action flips one bit. Each step costs 1 until all the bits are as desired, which ends the episode."""

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=BITS)

    def reset_env(self, key: Array, params: object) -> tuple[Goals, control.State]:
        state = control.State(jax.random.rademacher(key, (2, BITS), jnp.float32), jnp.zeros((), int))
        return self.observe(state), state

    def step_env(
        self, key: Array, state: control.State, action: Array, params: object
    ) -> tuple[Goals, control.State, Array, Array, dict[str, Array]]:
        state = control.State(state.obs.at[0, action].multiply(-1), state.time + 1)
        achieved, desired = state.obs
        is_success = self.compute_terminated(achieved, desired, {}, params)
        reward = self.compute_reward(achieved, desired, {}, params)
        return self.observe(state), state, reward, is_success, {"is_success": is_success}

    def observe(self, state: control.State) -> Goals:
        return {"achieved_goal": state.obs[0], "desired_goal": state.obs[1]}

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: object, params: object) -> Array:
        return (achieved_goal == desired_goal).all()

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: object, params: object) -> Array:
        return self.compute_terminated(achieved_goal, desired_goal, info, params) - 1.0

    def observation_space(self, params: object) -> spaces.Space:
        bits = spaces.Box(-1, 1, (BITS,))
        return spaces.Dict({"achieved_goal": bits, "desired_goal": bits})

    def action_space(self, params: object) -> spaces.Space:
        return spaces.Discrete(BITS)


SETTINGS = {
    "model.widths": (128,),
    **control.rollout(rounds=400, envs=8),
    **control.agent(gamma=0.9, n_steps=1, warmup=500, exploring=10_000, epsilon=0.2, capacity=32_000),
}

CLAIM = Claim(
    paper="HER",
    statement="By learning from goals that it happened to reach, DQN solves a task whose reward it seldom finds.",
    task=(
        f"The paper's task: flip {BITS} bits, one at a time, to match a random pattern. Only the exact pattern counts."
    ),
    arms=[
        Arm("DQN with HER", control.config("dqn", SETTINGS, env=BitFlipping, wrappers={"her": Hindsight})),
        Arm("DQN", control.config("dqn", SETTINGS, env=BitFlipping)),
    ],
    figure="Fraction of episodes that reach the pattern",
    metric="eval/info/is_success/last",
    rule=Beats(0.3),
    note=(
        "Hindsight goals come from any later state of the episode, whereas the paper's bit-flipping experiment uses "
        "the final state."
    ),
)
