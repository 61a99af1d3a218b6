"""The names of this family's methods and wrappers, with the methods' general settings."""

from rljax.recipes.control._general import CONTINUOUS, PPO, ControlMethod, ControlWrapper, Settings, sized
from rljax.recipes.control.demonstrations import H2O, RLPD, RPD, Snapshots

_RLPD: Settings = {**CONTINUOUS, **sized(steps=50, envs=1, length=1, rounds=5000, rate=3e-4)}
_H2O: Settings = {**CONTINUOUS, **sized(steps=100, envs=1, length=1, rounds=10_000, rate=3e-4)}

METHODS: dict[str, ControlMethod] = {
    "rlpd": ControlMethod(RLPD, "Efficient Online RL with Offline Data, arXiv:2302.02948", _RLPD),
    "rpd": ControlMethod(RPD, "Refined Policy Distillation, arXiv:2503.05833", PPO | CONTINUOUS),
    "h2o": ControlMethod(H2O, "When to Trust Your Simulator, arXiv:2206.13464", _H2O),
}
WRAPPERS = {"snapshots": ControlWrapper(Snapshots, "Snapshot Reinforcement Learning, arXiv:2403.00673")}
