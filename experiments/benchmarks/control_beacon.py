"""Trains PPO and SAC on a task whose Dict observation needs both its image and its vector, and on each part alone.

    python experiments/benchmarks/control_beacon.py --workdir=runs/beacon

A point must reach a beacon in ten steps. Only the image shows the beacon, and only the vector says where the point is.
Each line of output is one method and observation, with the last evaluation of each seed.
"""

import argparse
import json
import pathlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

import rljax

SIDE = 36  # of the image, in pixels
SPEED = 0.3  # the most that a step moves along each axis of the square from -1 to 1
REACH = 0.2  # the distance within which the beacon counts as reached
PARTS = {"both": ("image", "position"), "image": ("image",), "position": ("position",)}

SHARED = {"model.widths": (64, 64), "model.activation": "relu", "normalize.observations": False, "eval.episodes": 200}
SETTINGS: dict[str, dict[str, object]] = {
    "ppo": {
        "steps": 10,
        "rollout.envs": 32,
        "rollout.length": 10,
        "rollout.rounds": 10,
        "optimizer.learning_rate": 2e-3,
        "recipe.agent.gamma": 0.8,
        "recipe.agent.epochs": 3,
        "recipe.agent.minibatches": 4,
    },
    "sac": {
        "steps": 10,
        "rollout.envs": 4,
        "rollout.length": 1,
        "rollout.rounds": 200,
        "optimizer.learning_rate": 2e-3,
        "optimizer.schedule": "linear",
        "recipe.agent.gamma": 0.5,
        "recipe.agent.batch": 32,
        "recipe.agent.warmup": 400,
        "recipe.agent.capacity": 8000,
    },
}


@struct.dataclass
class BeaconState(environment.EnvState):
    position: Array
    beacon: Array


class Beacon(environment.Environment):
    """Each step pays minus the distance to the beacon. `parts` chooses what is observed."""

    def __init__(self, parts: str = "both"):
        self.parts = PARTS[parts]

    @property
    def default_params(self) -> Any:
        return environment.EnvParams(max_steps_in_episode=10)  # type: ignore[call-arg]

    def observation_space(self, params: Any) -> spaces.Dict:
        every = {"image": spaces.Box(0, 255, (SIDE, SIDE), jnp.uint8), "position": spaces.Box(-1, 1, (2,))}
        return spaces.Dict({name: every[name] for name in self.parts})

    def action_space(self, params: Any = None) -> spaces.Box:
        return spaces.Box(-1, 1, (2,))

    def reset_env(self, key: Array, params: Any) -> tuple[dict[str, Array], BeaconState]:
        position, beacon = jax.random.uniform(key, (2, 2), minval=-1)
        state = BeaconState(time=0, position=position, beacon=0.8 * beacon)  # type: ignore[call-arg]
        return self.shown(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        state = state.replace(time=state.time + 1, position=jnp.clip(state.position + SPEED * action, -1, 1))
        distance = jnp.linalg.norm(state.position - state.beacon)
        return self.shown(state), state, -distance, jnp.array(False), {"reached": distance < REACH}

    def shown(self, state: BeaconState) -> dict[str, Array]:
        rows, columns = jnp.abs(jnp.linspace(-1, 1, SIDE) - state.beacon[:, None]) < 0.2
        every = {"image": 255 * jnp.outer(rows, columns).astype(jnp.uint8), "position": state.position}
        return {name: every[name] for name in self.parts}


def measure(method: str, parts: str, seed: int, workdir: pathlib.Path) -> dict[str, float]:
    """Trains one agent. Returns its mean return, and the share of episodes that it ends at the beacon."""
    settings = SHARED | SETTINGS[method] | {"seed": seed, "env.args.parts": parts}
    rljax.train(rljax.control_config(method, env=Beacon, settings=settings), workdir)
    metrics = rljax.runtime.metrics(workdir)
    return {"return": metrics["eval/score"][1][-1], "reached": metrics["eval/info/reached/last"][1][-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", type=pathlib.Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="the settings were chosen on seed 0")
    args = parser.parse_args()
    for method in args.methods:
        for parts in args.parts:
            began = time.process_time()
            runs = [measure(method, parts, seed, args.workdir / f"{method}_{parts}_{seed}") for seed in args.seeds]
            figures = {name: np.round([run[name] for run in runs], 3).tolist() for name in ("return", "reached")}
            seconds = round((time.process_time() - began) / len(runs))
            print(json.dumps({"method": method, "parts": parts, **figures, "cpu_seconds_a_seed": seconds}), flush=True)


if __name__ == "__main__":
    main()
