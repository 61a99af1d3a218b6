"""The names of this family's methods and wrappers, with the methods' general settings."""

from rljax.control.costs import CostLimit
from rljax.recipes.control import _general as general
from rljax.recipes.control._general import ControlMethod, ControlWrapper, Settings
from rljax.recipes.control.costs import LagrangianPPO, LagrangianSAC, Recovery

# The goal is near enough to be found by chance. A far one is given up once the hazards on the way have a price.
_HAZARDS: Settings = {
    "env.name": "point_maze",
    "env.args.layout": ".../SH./SHG/SH./SH.",
    "env.args.jitter": 0.49,
    "env.args.stride": 1.0,
    "env.args.max_steps": 20,
}

METHODS: dict[str, ControlMethod] = {
    "ppo_lagrangian": ControlMethod(
        LagrangianPPO, "Benchmarking Safe Exploration in Deep RL (Ray et al., 2019)", general.PPO | _HAZARDS
    ),
    "sac_lagrangian": ControlMethod(LagrangianSAC, "OmniSafe, arXiv:2305.09304", general.SAC | _HAZARDS),
}
WRAPPERS = {
    "cost_limit": ControlWrapper(CostLimit, "Reward Constrained Policy Optimization, arXiv:1805.11074"),
    "recovery": ControlWrapper(Recovery, "Recovery RL, arXiv:2010.15920"),
}
