"""Diffusion Policy Policy Optimization, arXiv:2409.00588."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, routes

CLONE = routes.clone(routes.HURRIED, routes.SLOW)
SETTINGS = {
    **routes.HURRIED,
    **routes.DENOISER,
    **control.rollout(rounds=3, envs=32, length=32),
    **control.agent(tuned_steps=3, batch=256, updates=10, critic_scale=3.0, first_clip=0.1, clip=0.1, gamma=0.9),
    "optimizer.learning_rate": 1e-3,
}

CLAIM = Claim(
    paper="Diffusion PPO",
    statement=(
        "PPO over the last denoising steps raises a cloned diffusion policy's success rate above what it learned from "
        "demonstrations."
    ),
    task=f"{routes.HURRIED_TASK}, and 31,000 online steps.",
    arms=[Arm("Diffusion PPO", routes.config("diffusion_ppo", SETTINGS), uses={"needs.base.path": CLONE}), CLONE],
    figure=routes.SUCCESS,
    rule=Beats(0.2),
    methods=["control:diffusion_ppo"],
    versions=2,
    note=(
        "The baseline is the cloned policy, which gets no online steps. The paper's other fine-tuning methods are not "
        "compared. The clip is 0.1, ten times the default, because the run is short."
    ),
)
