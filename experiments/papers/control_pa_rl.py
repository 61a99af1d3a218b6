"""Policy Agnostic RL: Offline RL and Online RL Fine-Tuning of Any Class and Backbone, arXiv:2412.06685."""

import dataclasses

from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import Experience, Replaying, Transitions
from rljax.experiments.papers.tasks import control, routes
from rljax.recipes.control import IQL


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetunedIQL(IQL, Replaying):
    """IQL that learns offline and then goes on in the environment, as PA-RL does."""

    finetune: bool = True

    @property
    def online(self) -> bool:  # type: ignore[override]
        return self.finetune

    def from_base(self) -> dict[str, str]:
        return {name: name for name in ("actor", "critic", "value") if self.finetune}

    def sample(self, experience: Experience, key: Array) -> Transitions:
        return Replaying.sample(self, experience, key)


SINGLE = {"model.chunk": 1}
CLONE = routes.clone(routes.HURRIED | SINGLE, routes.SLOW)
SHARED = routes.HURRIED | routes.OFF_POLICY | control.agent(layer_norm=True) | {"optimizer.schedule": "constant"}
OFFLINE = control.rollout(rounds=150) | control.agent(finetune=False)
ONLINE = control.rollout(rounds=25, envs=4)
SEARCH = control.agent(critics=2, samples=8, kept=3, climbs=3, step_size=0.3, temperature=0.02)
PA_RL = SHARED | routes.DENOISER | SINGLE | SEARCH
GAUSSIAN = SHARED | control.agent(beta=30.0)  # values are at most 1

PA_RL_START = Arm("PA-RL offline", routes.config("pa_rl", PA_RL | OFFLINE), routes.SLOW | {"needs.base.path": CLONE})
IQL_START = Arm("IQL offline", routes.config("iql", GAUSSIAN | OFFLINE, agent=FinetunedIQL), routes.SLOW)

CLAIM = Claim(
    paper="PA-RL",
    statement=(
        "A diffusion policy that acts on, and imitates, a search for the highest Q fine-tunes better than IQL's "
        "Gaussian policy with the same kind of critics."
    ),
    task=f"{routes.HURRIED_TASK}: 1,500 offline updates, and then 1,000 online steps.",
    arms=[
        Arm("PA-RL", routes.config("pa_rl", PA_RL | ONLINE), routes.SLOW | {"needs.base.path": PA_RL_START}),
        Arm(
            "IQL",
            routes.config("iql", GAUSSIAN | ONLINE, agent=FinetunedIQL),
            routes.SLOW | {"needs.base.path": IQL_START},
        ),
    ],
    figure=routes.SUCCESS,
    rule=Beats(0.05),
    methods=["control:pa_rl"],
    shows=["start/score", "train/reward/mean"],
    note=(
        "All seeds of an arm start from the same offline run. The search is small: 3 of 8 samples take 3 gradient "
        "steps. PA-RL has its whole lead before the online steps, during which IQL gains more. PA-RL's policy also "
        "gets 2,000 updates of cloning first."
    ),
)
