"""SERL: A Software Suite for Sample-Efficient Robotic Reinforcement Learning, arXiv:2401.16013."""

import dataclasses

import jax
import optax
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import LearnedReward, Net, Replay, Transitions
from rljax.experiments.papers.tasks import control, demonstrated


@dataclasses.dataclass(frozen=True, kw_only=True)
class SuccessClassifier(LearnedReward):
    """Pays 1 where a classifier sees success. That learns from the demonstrations' labelled frames, before any play."""

    needs_data = True
    info_keys = ("is_success",)

    def init_model(self, key: Array) -> Net:
        return Net.of(self.mlp(1), key, self.obs).frozen()

    def fit(self, model: Net, data: Replay) -> Net:
        adam = optax.adam(1e-2)

        def loss(params: dict[str, Array]) -> Array:
            logits = dataclasses.replace(model, params=params)(data.steps.next_obs)[..., 0]
            return optax.sigmoid_binary_cross_entropy(logits, data.steps.info["is_success"]).mean()

        def update(_: Array, carried: tuple[dict[str, Array], optax.OptState]) -> tuple[optax.Params, optax.OptState]:
            params, moments = carried
            updates, moments = adam.update(jax.grad(loss)(params), moments)
            return optax.apply_updates(params, updates), moments

        params, _ = jax.lax.fori_loop(0, 500, update, (model.params, adam.init(model.params)))
        return dataclasses.replace(model, params=params)

    def reward(self, model: Net, steps: Transitions) -> Array:
        return model(steps.next_obs)[..., 0] > 0


SETTINGS = {
    **demonstrated.OFF_POLICY,
    **demonstrated.SPARSE,
    **control.rollout(rounds=100, envs=2),
    **control.agent(updates=4, critics=2),
}
SERL = demonstrated.config("rlpd", SETTINGS, wrappers={"classifier": SuccessClassifier})

CLAIM = Claim(
    paper="SERL",
    statement=(
        "RLPD with a few demonstrations, rewarded only by a success classifier, does the task faster than a policy "
        "cloned from five times as many demonstrations."
    ),
    task=(
        f"{demonstrated.TASK}, from 20 episodes of a slow script and 2,000 online steps. The cloned policy gets 100 "
        "episodes."
    ),
    arms=[Arm("SERL", SERL, uses=demonstrated.FEW), demonstrated.CLONE],
    figure=demonstrated.FIGURE,
    rule=Beats(2.0),
    shows=["eval/info/is_success/last"],
    note=(
        "A point stands in for the robot, its position for the cameras, and a script for the operator. The maze labels "
        "the demonstrations' frames, and its reward is never trained on. The maze resets itself, so the paper's second "
        "policy, which undoes the task, is not tested. As in the paper, the baseline is the cloned policy, which gets "
        "no online steps."
    ),
)
