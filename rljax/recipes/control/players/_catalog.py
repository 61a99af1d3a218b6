"""The names of this family's methods and wrappers, with the methods' general settings."""

from rljax.recipes.control._general import ON_POLICY, ControlMethod, ControlWrapper, Settings, sized
from rljax.recipes.control.players._ippo import IPPO, MAPPO
from rljax.recipes.control.players._qmix import QMIX
from rljax.recipes.control.players._self_play import SelfPlay

_GAME: Settings = {"env.name": "jaxmarl:MPE_simple_spread_v3", "normalize.observations": False}
_PPO: Settings = {**ON_POLICY, **_GAME, **sized(steps=50, envs=16, length=128, rounds=10, rate=2e-3)}
_QMIX: Settings = {
    **_GAME,
    **sized(steps=50, envs=16, length=1, rounds=500, rate=1e-3),
    "model.widths": (64, 64),
    "optimizer.schedule": "linear",
    "optimizer.clip_norm": 10.0,
    "recipe.agent.target_every": 200,
}

METHODS: dict[str, ControlMethod] = {
    "ippo": ControlMethod(IPPO, "Is Independent Learning All You Need in StarCraft?, arXiv:2011.09533", _PPO),
    "mappo": ControlMethod(MAPPO, "The Surprising Effectiveness of PPO in Cooperative Games, arXiv:2103.01955", _PPO),
    "qmix": ControlMethod(QMIX, "QMIX: Monotonic Value Function Factorisation, arXiv:1803.11485", _QMIX),
}
WRAPPERS = {"self_play": ControlWrapper(SelfPlay, "Emergent Complexity via Multi-Agent Competition, arXiv:1710.03748")}
