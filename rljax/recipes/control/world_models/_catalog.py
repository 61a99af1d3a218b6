"""The names of this family's methods and wrappers, with the methods' general settings."""

from rljax.recipes.control._general import CONTINUOUS, ControlMethod, ControlWrapper, Settings, sized
from rljax.recipes.control.world_models._dyna import Dyna
from rljax.recipes.control.world_models._mbpo import MBPO
from rljax.recipes.control.world_models._pets import PETS

_PETS: Settings = {
    **CONTINUOUS,
    **sized(steps=50, envs=1, length=200, rounds=1, rate=1e-3),
    "model.widths": (200, 200, 200),
    "model.activation": "silu",
    "eval.episodes": 4,  # each of their steps is a search
}
_MBPO: Settings = {**CONTINUOUS, **sized(steps=100, envs=1, length=25, rounds=40, rate=3e-4)}

METHODS = {
    "pets": ControlMethod(PETS, "Deep RL in a Handful of Trials, arXiv:1805.12114", _PETS),
    "mbpo": ControlMethod(MBPO, "When to Trust Your Model, arXiv:1906.08253", _MBPO),
}
WRAPPERS = {
    "dyna": ControlWrapper(Dyna, "Integrated Architectures for Learning, Planning, and Reacting (Sutton, 1990)")
}
