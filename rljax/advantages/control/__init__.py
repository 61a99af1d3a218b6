"""The targets and advantages of control methods. Pure array functions, each with a float32 result.

N counts transitions, C critics, A actions, T steps of time and E environments. A transition's `discounts` is the weight
of what follows it: `gamma ** steps`, or 0 where the episode terminated.
"""

from rljax.advantages.control._gae import chunk_gae, chunk_members, truncated_gae
from rljax.advantages.control._improvement import advantage_weights, climbed_actions
from rljax.advantages.control._targets import (
    double_q_target,
    dsac_t_targets,
    n_step_reward,
    recoil_target,
    reference_returns,
    soft_q_target,
    td_target,
)

__all__ = [
    "advantage_weights",
    "chunk_gae",
    "chunk_members",
    "climbed_actions",
    "double_q_target",
    "dsac_t_targets",
    "n_step_reward",
    "recoil_target",
    "reference_returns",
    "soft_q_target",
    "td_target",
    "truncated_gae",
]
