"""FastRLAP: A System for Learning High-Speed Driving via Deep RL and Autonomous Practicing, arXiv:2304.09831."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, ArraySpec, Experience, Net, Report, Seen, Transitions, Tree
from rljax.control.networks import Ensemble, Network, dense
from rljax.experiments.papers.tasks import control, laps
from rljax.recipes.control import IQL
from rljax.recipes.control.demonstrations import RLPD

FEATURES = 8


def joined(obs: Any, *vectors: Array) -> Array:
    """An input layer for an observation whose picture has been encoded."""
    return jnp.concatenate([obs["picture"], obs["sensors"], *vectors], -1)


def encoder(picture: Array) -> Array:
    return jnp.tanh(dense(FEATURES, 1.0)(jax.nn.relu(dense(32)(picture))))


def encoding(obs: Any, *vectors: Array) -> Array:
    """An input layer with an encoder of its own."""
    return joined(obs | {"picture": encoder(obs["picture"])}, *vectors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretraining(IQL):
    """IQL on the drives of other courses. Only its first critic's encoder is kept."""

    def input_layer(self) -> Callable[..., Array]:
        return encoding


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromScratch(RLPD):
    """The same learner with no recorded episodes. Its networks train their own encoders as it practises."""

    needs_data = False

    def input_layer(self) -> Callable[..., Array]:
        return encoding


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastRLAP(RLPD):
    """RLPD on the features of a frozen, pretrained encoder.

    Half of each batch is from the slow lap, where the authors alternate whole batches. They also limit how far an
    action may be from the last, and this does not.
    """

    def from_base(self) -> dict[str, str]:
        return {"encoder": "critic"}

    def input_layer(self) -> Callable[..., Array]:
        return joined

    def init(self, key: Array, returns: Array) -> AgentState:
        # As an ensemble of one, its weights have the names of the first critic's first layers.
        net = Net.of(Ensemble(Network(encoder), 1), key, jnp.zeros((1, laps.PIXELS)))
        encoded: dict[str, Any] = {"picture": ArraySpec((FEATURES,)), "sensors": ArraySpec((laps.SENSORS,))}
        on_features = dataclasses.replace(self, spec=dataclasses.replace(self.spec, observation=encoded))
        return RLPD.init(on_features, key, returns) | {"encoder": net.frozen()}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        return super().act(state, memory, seen._replace(obs=self.encoded(state, seen.obs)), key, explore)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def encode(steps: Transitions) -> Transitions:
            return steps._replace(obs=self.encoded(state, steps.obs), next_obs=self.encoded(state, steps.next_obs))

        return super().learn(state, experience.relabelled(encode), key)

    def encoded(self, state: AgentState, obs: Any) -> Tree:
        return obs | {"picture": state["encoder"](obs["picture"])[0]}


SHARED = {
    "steps": 5,
    "normalize.observations": False,
    "normalize.rewards": False,
    "eval.episodes": 32,
    **control.agent(gamma=0.9, batch=64, polyak=0.02, layer_norm=True),
}
OTHER_COURSES = {"env.args.elsewhere": True}
PRIOR_DRIVES = control.recording(laps.Driver, laps.Course, 64, OTHER_COURSES | control.agent(speed=3.0, noise=0.6))
SLOW_LAP = control.recording(laps.Driver, laps.Course, 1, {"env.args.seconds": 105} | control.agent(noise=0.1))
PRETRAINING = SHARED | OTHER_COURSES | control.rollout(rounds=600)
PRETRAINED = Arm(
    "Pretraining", control.config("iql", PRETRAINING, agent=Pretraining, env=laps.Course), {"data.path": PRIOR_DRIVES}
)
PRACTICE = {
    **SHARED,
    "env.args.seconds": 100_000,  # so the car is never put back
    "eval.args.seconds": 60,
    **control.rollout(rounds=60, length=2),
    **control.agent(updates=4, critics=2, warmup=50, capacity=600, backup_entropy=False, first_alpha=0.1),
}

CLAIM = Claim(
    paper="FastRLAP",
    statement=(
        "With an encoder that IQL has pretrained on slow drives elsewhere, and one slow demonstration lap, a car that "
        "practises by itself laps faster than one that starts from scratch."
    ),
    task=(
        "Drive a winding ring from noisy images of the road, after 600 steps (5 minutes of driving) of practice with "
        "no resets."
    ),
    arms=[
        Arm(
            "FastRLAP",
            control.config("rlpd", PRACTICE, agent=FastRLAP, env=laps.Course),
            uses={"needs.base.path": PRETRAINED, "data.path": SLOW_LAP},
        ),
        Arm("From scratch", control.config("rlpd", PRACTICE, agent=FromScratch, env=laps.Course)),
    ],
    figure="Laps per minute; the demonstration lap's driver makes 0.6",
    metric="eval/info/laps/last",
    rule=Beats(0.2),
    versions=2,
    shows=["eval/info/crashed", "train/info/crashed", "train/info/speed"],
    note=(
        "A simulated car with 8 by 8 images stands in for the robot, and a script for the human drivers. Both arms "
        "have the course checkpoints and the scripted recovery. That recovery knows the road's direction, whereas the "
        "authors' reverses at random. The baseline lacks both the prior drives and the slow lap, so their effects are "
        "not separated. There are 2 critics, and the authors have 10. Both arms learn to lap at nearly top speed: "
        "images this small need no pretrained encoder."
    ),
)
