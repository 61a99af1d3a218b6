"""The names of this family's methods and wrappers, with the methods' general settings."""

from rljax.control.goals import Hindsight
from rljax.recipes.control import _general as general
from rljax.recipes.control import goals
from rljax.recipes.control._general import ControlMethod, ControlWrapper, Settings

_TD3: Settings = {**general.CONTINUOUS, **general.sized(steps=100, envs=1, length=2, rounds=5000, rate=3e-4)}
_OFFLINE: Settings = {
    **general.OFFLINE,
    "env.name": "point_maze",
    "env.args.observation": "goals",
    "normalize.rewards": False,  # they learn from no rewards
}
_ZERO_SHOT: Settings = {**_OFFLINE, "optimizer.learning_rate": 1e-4}
_BREEZE: Settings = {**_ZERO_SHOT, "model.chunk": 1, "model.denoising_steps": 10}

METHODS: dict[str, ControlMethod] = {
    "td3": ControlMethod(
        goals.TD3, "Addressing Function Approximation Error in Actor-Critic Methods, arXiv:1802.09477", _TD3
    ),
    "gcbc": ControlMethod(goals.GCBC, "Learning Latent Plans from Play, arXiv:1903.01973", _OFFLINE),
    "gciql": ControlMethod(
        goals.GCIQL, "OGBench: Benchmarking Offline Goal-Conditioned RL, arXiv:2410.20092", _OFFLINE
    ),
    "hiql": ControlMethod(
        goals.HIQL, "HIQL: Offline Goal-Conditioned RL with Latent States, arXiv:2307.11949", _OFFLINE
    ),
    "ota": ControlMethod(goals.OTA, "Option-aware Temporally Abstracted Value, arXiv:2505.12737", _OFFLINE),
    "hilp": ControlMethod(goals.HILP, "Foundation Policies with Hilbert Representations, arXiv:2402.15567", _OFFLINE),
    "stitched_gcbc": ControlMethod(
        goals.StitchedGCBC, "Closing the Gap between TD Learning and Supervised Learning, arXiv:2401.11237", _OFFLINE
    ),
    "fb": ControlMethod(
        goals.ForwardBackward, "Does Zero-Shot Reinforcement Learning Exist?, arXiv:2209.14935", _ZERO_SHOT
    ),
    "breeze": ControlMethod(goals.BREEZE, "Towards Robust Zero-Shot Reinforcement Learning, arXiv:2510.15382", _BREEZE),
}
WRAPPERS = {"her": ControlWrapper(Hindsight, "Hindsight Experience Replay, arXiv:1707.01495")}
