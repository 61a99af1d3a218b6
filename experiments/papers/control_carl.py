"""CaRL: Learning Scalable Planning Policies with Simple Rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, ring

TRACK = ring.Track()
SPEED_LIMIT = 6.0
LIGHTS = 3  # evenly spaced, and all in step
CYCLE = 24  # the steps of a light: green, then yellow from YELLOW, and red from RED
YELLOW = 12
RED = 16
SIGHT = 18.0  # how far off a light is seen


class State(NamedTuple):
    car: ring.Car
    steering: Array  # the last
    clock: Array  # of the lights
    driven: Array  # along the road, not counting what speeding gained
    time: Array

    @property
    def angle(self) -> Array:
        return ring.bearing(self.car.place)

    @property
    def offset(self) -> Array:
        return TRACK.offset(self.car.place)

    @property
    def angle_to_light(self) -> Array:
        return jnp.mod(-self.angle, 2 * jnp.pi / LIGHTS)

    @property
    def to_light(self) -> Array:
        return jnp.minimum(self.angle_to_light * TRACK.stretch(self.angle), SIGHT)

    def veer(self, ahead: float = 0.0) -> Array:
        """The car's heading, from that of the road so many radians further round."""
        return ring.wrapped(self.car.heading - TRACK.direction(self.angle + ahead))


def route_completion(after: State, progress: Array, ran_light: Array) -> Array:
    """CaRL's reward: the percentage of a kilometre's route that a step adds, times a factor for each soft fault."""
    for_speeding = jnp.clip(1 - (after.car.speed - SPEED_LIMIT) / 2.23, 0, 1)  # it is 0 at 8 km/h over the limit
    for_straying = jnp.clip(1 - jnp.abs(after.offset) / ring.HALF_WIDTH, 0, 1)
    return jnp.maximum(progress, 0) / 10 * for_speeding * for_straying - ran_light


def shaped_sum(before: State, after: State, ran_light: Array, terminated: Array) -> Array:
    """The reward of Roach (Zhang et al. 2021), with the weights that CaRL's authors reproduce."""
    is_green = after.clock < YELLOW
    wanted_speed = SPEED_LIMIT * jnp.where(is_green, 1, jnp.clip((after.to_light - 5) / 5, 0, 1))
    for_speed = 1 - jnp.abs(after.car.speed - wanted_speed) / SPEED_LIMIT
    for_steering = -0.1 * (jnp.abs(after.steering - before.steering) > 0.01)
    for_ending = -1.0 * terminated - ran_light * after.car.speed
    return for_speed - jnp.abs(after.offset) / 2 - jnp.abs(after.veer()) + for_steering + for_ending


class Town(ring.Driving):
    """The ring with traffic lights. Leaving the road, or running a red light, ends the episode under either reward."""

    def __init__(self, shaped: bool = False):
        self.shaped = shaped

    def reset_env(self, key: Array, params: object) -> tuple[Array, State]:
        car_key, clock_key = jax.random.split(key)
        clock = jax.random.randint(clock_key, (), 0, CYCLE)
        state = State(ring.Car.parked(TRACK, car_key), jnp.zeros(()), clock, jnp.zeros(()), jnp.zeros((), int))
        return self.get_obs(state), state

    def step_env(
        self, key: Array, state: State, action: Array, params: object
    ) -> tuple[Array, State, Array, Array, dict[str, Array]]:
        after = State(state.car.driven(action), action[0], (state.clock + 1) % CYCLE, state.driven, state.time + 1)
        swept = ring.wrapped(after.angle - state.angle)
        progress = swept * TRACK.stretch(state.angle)
        after = after._replace(driven=state.driven + progress / jnp.maximum(after.car.speed / SPEED_LIMIT, 1))
        ran_light = (swept > state.angle_to_light) & (state.clock >= RED)
        terminated = ran_light | (jnp.abs(after.offset) > ring.HALF_WIDTH)
        if self.shaped:
            reward = shaped_sum(state, after, ran_light, terminated)
        else:
            reward = route_completion(after, progress, ran_light)
        return self.get_obs(after), after, reward, terminated, {"driven": after.driven, "fault": terminated}

    def get_obs(self, state: State, params: object = None, key: object = None) -> Array:
        nearness = 1 - state.to_light / SIGHT
        light = [nearness, nearness * (state.clock >= YELLOW), nearness * (state.clock >= RED)]
        road = [state.offset, state.veer(), state.veer(0.1), state.veer(0.2)]
        return jnp.array([state.car.speed, state.steering, *road, *light])

    def observation_space(self, params: object) -> spaces.Space:
        return spaces.Box(-jnp.inf, jnp.inf, (9,))


def arm(name: str, shaped: bool, minibatch: int = 1024) -> Arm:
    settings = {"steps": 5, "env.args.shaped": shaped} | control.rollout(rounds=8, envs=128, length=32)
    return Arm(name, control.config("ppo", settings | control.agent(minibatches=128 * 32 // minibatch), env=Town))


CLAIM = Claim(
    paper="CaRL",
    statement=(
        "With large minibatches, PPO drives better on a reward for route progress alone, which infractions reduce or "
        "terminate, than on a sum of shaped terms."
    ),
    task="Drive a winding ring with traffic lights, for 164,000 steps in minibatches of 1,024.",
    arms=[arm("Route completion", False), arm("Shaped sum", True)],
    figure="Metres driven in 32 seconds or until an infraction, not counting gains from speeding",
    metric="eval/info/driven/last",
    rule=Beats(10.0),
    shows=["eval/info/fault/last"],
    note=(
        "A ring without other traffic stands in for CARLA, so the reward has no factors for comfort or time to "
        "collision. The metric is closer to the first arm's reward than to the second's, as the paper's driving score "
        "is. On two of three seeds, the shaped sum's car commits no infraction but drives only about as far as the "
        "first light. Small minibatches are not tested, so this does not show that minibatch size is the cause."
    ),
)
