"""xminigrid's DoorKey with a caption for each step, a script that judges captions, and ONI's bonus from its labels."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xminigrid
from gymnax.environments import environment, spaces
from jax import Array
from xminigrid.core.actions import take_action
from xminigrid.core.constants import NUM_ACTIONS, Tiles
from xminigrid.core.observation import transparent_field_of_view
from xminigrid.types import AgentState

from rljax.claims import Arm
from rljax.control import LearnedReward, Transitions, Tree
from rljax.experiments.papers.tasks import control

VIEW = 5
TOGGLE = 5  # the action

# A caption is an event and what lies ahead, as in "You pick up the key. You face the floor."
EVENTS = (
    "You pick up the key",
    "You drop the key",
    "The door opens",
    "The door closes",
    "The door is locked",
    "You step into the doorway",
    "You walk",
    "You turn",
    "Nothing happens",
)
AHEAD = (Tiles.FLOOR, Tiles.WALL, Tiles.KEY, Tiles.DOOR_LOCKED, Tiles.DOOR_CLOSED, Tiles.DOOR_OPEN, Tiles.GOAL)
CAPTIONS = len(EVENTS) * len(AHEAD)
_EVENT_OF, _AHEAD_OF = np.divmod(np.arange(CAPTIONS), len(AHEAD))
PHRASES = np.concatenate([np.eye(len(EVENTS))[_EVENT_OF], np.eye(len(AHEAD))[_AHEAD_OF]], 1, dtype=np.float32)

# What the script, which stands in for the language model, answers of each caption.
_HELPFUL_EVENTS = ("You pick up the key", "The door opens", "You step into the doorway")
HELPFUL = np.isin(np.array(EVENTS)[_EVENT_OF], _HELPFUL_EVENTS) | (np.array(AHEAD)[_AHEAD_OF] == Tiles.GOAL)


class State(NamedTuple):
    grid: Array
    agent: AgentState
    repeats: Array  # [CAPTIONS] how often this episode has had each
    time: Array


class CaptionedDoorKey(environment.Environment):
    """The goal pays 1. `info` has the step's "caption", and its "repeats" in this episode, this one included.

    The agent sees the kinds of the tiles ahead, and whether it has the key.
    """

    def __init__(self, size: int = 8):
        self._rooms, self._params = xminigrid.make("MiniGrid-DoorKey-8x8", height=size, width=size)

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=48)

    def reset_env(self, key: Array, params: object) -> tuple[Array, State]:
        drawn = self._rooms.reset(self._params, key).state
        state = State(drawn.grid, drawn.agent, jnp.zeros(CAPTIONS), jnp.zeros((), int))
        return _observation(_view(state), state), state

    def step_env(
        self, key: Array, state: State, action: Array, params: object
    ) -> tuple[Array, State, Array, Array, dict[str, Array]]:
        # DoorKey has no rules and one goal, so this is all of xminigrid's step, which takes far longer to compile.
        grid, agent, _ = take_action(state.grid, state.agent, action)
        after = State(grid, agent, state.repeats, state.time + 1)
        view = _view(after)
        has_arrived = view[-1, VIEW // 2] == Tiles.GOAL

        caption = _caption(state, action, after, view)
        after = after._replace(repeats=state.repeats + jax.nn.one_hot(caption, CAPTIONS))
        info = {"caption": caption, "repeats": after.repeats[caption]}
        return _observation(view, after), after, has_arrived.astype(float), has_arrived, info

    def observation_space(self, params: object) -> spaces.Space:
        return spaces.Box(0, 1, (VIEW * VIEW * (len(AHEAD) - 1) + 1,))

    def action_space(self, params: object) -> spaces.Space:
        return spaces.Discrete(NUM_ACTIONS)


def _view(state: State) -> Array:
    """The kinds [VIEW, VIEW] of the tiles in sight. The agent stands in the middle of the last row."""
    return transparent_field_of_view(state.grid, state.agent, VIEW, VIEW)[..., 0]


def _has_key(state: State) -> Array:
    return state.agent.pocket[0] == Tiles.KEY


def _observation(view: Array, state: State) -> Array:
    kinds = view[..., None] == np.array(AHEAD[1:])
    return jnp.append(kinds, _has_key(state)).astype(float)


def _caption(before: State, action: Array, after: State, view: Array) -> Array:
    ahead = view[-2, VIEW // 2]
    has_moved = (after.agent.position != before.agent.position).any()
    happened = [  # in the order of EVENTS
        _has_key(after) & ~_has_key(before),
        _has_key(before) & ~_has_key(after),
        (action == TOGGLE) & (ahead == Tiles.DOOR_OPEN),
        (action == TOGGLE) & (ahead == Tiles.DOOR_CLOSED),
        (action == TOGGLE) & (ahead == Tiles.DOOR_LOCKED),
        has_moved & (view[-1, VIEW // 2] == Tiles.DOOR_OPEN),
        has_moved,
        after.agent.direction != before.agent.direction,
        True,
    ]
    return jnp.array(happened).argmax() * len(AHEAD) + (ahead == np.array(AHEAD)).argmax()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptionBonus(LearnedReward):
    """What the forms of ONI (Zheng et al. 2024, arXiv:2410.23022) share. A subclass has `scores`.

    As in the authors' code, a caption's score is divided by the cube of its repeats in the episode.

    Attributes:
      delay: the rounds that the labeller takes to answer, during which training goes on.
    """

    weight: float = 0.1
    env_weight: float = 1.0
    delay: int = 4

    info_keys = ("caption", "repeats")

    def scores(self, model: Tree) -> Array:
        """Those [CAPTIONS] of all captions."""
        raise NotImplementedError

    def reward(self, model: Tree, steps: Transitions) -> Array:
        return self.scores(model)[steps.info["caption"].astype(int)] / steps.info["repeats"] ** 3

    def waited(self, waits: Array, asked: Array) -> Array:
        """The rounds since each question was first put, after a round that puts those in `asked`; 0 if it never was."""
        return waits + ((waits > 0) | asked)

    def answered(self, waits: Array) -> Array:
        return waits > self.delay


def visits(steps: Transitions) -> Array:
    """How many [CAPTIONS] of the transitions [T, E] have each caption."""
    return jax.nn.one_hot(steps.info["caption"].astype(int), CAPTIONS).sum((0, 1))


TASK = "xminigrid's 8 by 8 DoorKey: fetch the key, open the door and reach the goal in 48 steps. Rewards are sparse."
FIGURE = "Fraction of episodes that reach the goal"
STAND_INS = (
    "A grid with 63 possible captions stands in for NetHack. A script stands in for the language model: it makes no "
    "mistakes, and answers 4 rounds after it is asked."
)
_SETTINGS = {
    "steps": 5,
    "eval.explore": True,
    "normalize.observations": False,
    **control.rollout(rounds=24, envs=32, length=32),
    **control.agent(gamma=0.95, epochs=2, minibatches=4, entropy_coef=0.01),
}
SPARSE = Arm("Sparse reward", control.config("ppo", _SETTINGS, env=CaptionedDoorKey))


def arm(name: str, bonus: type[CaptionBonus]) -> Arm:
    return Arm(name, control.config("ppo", _SETTINGS, env=CaptionedDoorKey, wrappers={"oni": bonus}))
