"""Methods that learn how to weigh several reward functions."""

from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.learners import term
from rljax.recipes._online import critic, online, policy_terms


def constrained_rlhf() -> ConfigDict:
    """Constrained RLHF: stays near the reference, subject to each reward reaching a threshold, by Lagrange multipliers.

    This is the paper's mu-PPO, with "at least" constraints. The multipliers take one step a batch, not one for each of
    our four updates. A threshold is on the reward times its weight. All are 1 until `thresholds` gives them, in the
    order of `config.rewards`.
    """
    terms = policy_terms(losses.ppo_clip, losses.token_mean)
    terms["value"] = term(losses.multi_value_clip, coef=0.1, rowwise=True)
    return online(
        derive={"advantages,returns": advantages.lagrangian},
        losses=terms,
        critic=critic(per_reward=True),
        minibatches=4,
    )


def dynamic_weights() -> ConfigDict:
    """Dynamic reward weighting: scales the reward by how much the policy has lately extended the Pareto front.

    `advantages.hypervolume_scaling` states the departures. Advantages are RLOO's, since GRPO's would cancel the scale.
    """
    return online(
        derive={"rewards,scale": advantages.hypervolume_scaling, "advantages": advantages.leave_one_out},
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )
