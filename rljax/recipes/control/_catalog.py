"""The control methods and the wrappers that a variant can name. Each family lists its own."""

from rljax.recipes import control
from rljax.recipes.control import _general as general
from rljax.recipes.control._general import ControlMethod
from rljax.recipes.control.costs import _catalog as costs
from rljax.recipes.control.demonstrations import _catalog as demonstrations
from rljax.recipes.control.goals import _catalog as goals
from rljax.recipes.control.players import _catalog as players
from rljax.recipes.control.rewards import _catalog as rewards
from rljax.recipes.control.world_models import _catalog as world_models

_PLAIN = {
    "ppo": ControlMethod(control.PPO, "Proximal Policy Optimization Algorithms, arXiv:1707.06347", general.PPO),
    "dqn": ControlMethod(
        control.DQN, "Deep Reinforcement Learning with Double Q-learning, arXiv:1509.06461", general.DQN
    ),
    "sac": ControlMethod(control.SAC, "Soft Actor-Critic Algorithms and Applications, arXiv:1812.05905", general.SAC),
    "dsac_t": ControlMethod(
        control.DSACT, "Distributional Soft Actor-Critic with Three Refinements, arXiv:2310.05858", general.DSAC_T
    ),
    "residual": ControlMethod(
        control.Residual,
        "Residual Off-Policy RL for Finetuning Behavior Cloning Policies, arXiv:2509.19301",
        general.RESIDUAL,
    ),
    "gtrxl": ControlMethod(control.GTrXL, "Stabilizing Transformers for RL, arXiv:1910.06764", general.MEMORY),
    "s5": ControlMethod(
        control.S5, "Structured State Space Models for In-Context RL, arXiv:2303.03982", general.MEMORY
    ),
    "bc": ControlMethod(control.BC, "ALVINN (Pomerleau, 1988)", general.OFFLINE),
    "iql": ControlMethod(control.IQL, "Offline RL with Implicit Q-Learning, arXiv:2110.06169", general.OFFLINE),
    "f_dvl": ControlMethod(control.FDVL, "Dual RL, arXiv:2302.08560", general.OFFLINE),
    "recoil": ControlMethod(control.ReCOIL, "Dual RL, arXiv:2302.08560", general.OFFLINE),
    "decision_transformer": ControlMethod(
        control.DecisionTransformer, "Multi-Objective Decision Transformers, arXiv:2308.16379", general.TRANSFORMER
    ),
    "cql": ControlMethod(control.CQL, "Conservative Q-Learning for Offline RL, arXiv:2006.04779", general.FROM_DATA),
    "cal_ql": ControlMethod(
        control.CalQL, "Cal-QL: Calibrated Offline RL Pre-Training, arXiv:2303.05479", general.FROM_DATA
    ),
    "diffusion_bc": ControlMethod(control.DiffusionBC, "Diffusion Policy, arXiv:2303.04137", general.OFFLINE),
    "diffusion_ppo": ControlMethod(
        control.DiffusionPPO, "Diffusion Policy Policy Optimization, arXiv:2409.00588", general.DIFFUSION_PPO
    ),
    "expo": ControlMethod(control.EXPO, "EXPO: Stable RL with Expressive Policies, arXiv:2507.07986", general.EXPO),
    "pa_rl": ControlMethod(control.PARL, "Policy Agnostic RL, arXiv:2412.06685", general.PA_RL),
    "aloe": ControlMethod(control.ALOE, "ALOE: Action-Level Off-Policy Evaluation, arXiv:2602.12691", general.ALOE),
}

_FAMILIES = (goals, costs, world_models, demonstrations, rewards, players)
CONTROL = _PLAIN | {name: method for family in _FAMILIES for name, method in family.METHODS.items()}
WRAPPERS = {name: entry.wrapper for family in _FAMILIES for name, entry in family.WRAPPERS.items()}
WRAPPER_PAPERS = {name: entry.paper for family in _FAMILIES for name, entry in family.WRAPPERS.items()}
