"""AReaL, arXiv:2505.24298."""

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import programs


def _naive() -> Arm:
    """GRPO whose ratio, and so its clip, is to the policy that sampled."""
    arm = programs.arm("grpo", programs.STALE, name="clip around the sampler")
    assert arm.config
    to_sampler = rljax.use("sampler_logprobs")
    arm.config.recipe.losses = rljax.recipes.policy_terms(
        rljax.losses.ppo_clip, rljax.losses.token_mean, old_logprobs=to_sampler
    )
    return arm


CLAIM = Claim(
    paper="AReaL",
    statement=(
        "On stale samples, clipping around the latest policy, with an importance weight for the sampler, beats "
        "clipping around the sampler."
    ),
    task="`programs`, with samples that are 16 steps old in a run of 64 steps.",
    arms=[
        programs.arm("decoupled_ppo", programs.STALE),
        _naive(),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["decoupled_ppo"],
    versions=3,
)
