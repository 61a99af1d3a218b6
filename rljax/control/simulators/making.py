"""Making the simulator that `config.env` describes: by its name, or by the user's function."""

import functools
import importlib
from typing import Any

from ml_collections import ConfigDict

from rljax import env_modules
from rljax.config import function_name
from rljax.control.simulators.protocol import Simulator
from rljax.errors import UsageError, require, unknown
from rljax.extras import library, making

_AUTORESET_MODES = ("same_step", "next_step", "disabled")
# `env.name=LIBRARY:NAME` goes to the function `named` of the module `_LIBRARY`, in this folder.
_LIBRARIES = ("playground", "xminigrid", "jaxmarl", "pettingzoo")
_OF_ROBOTICS = ("AdroitHand", "AntMaze_", "Fetch", "FrankaKitchen", "Hand", "PointMaze_")
_VECTORS = ("sync", "async", "vector_entry_point")


def make_simulator(
    settings: ConfigDict, *, resumable: bool = False, flattens: bool = False, draws: bool = False
) -> Simulator:
    """The user's own environment; or `point_maze`; or a named library's; or gymnax's; or else Gymnasium's.

    Args:
      settings: `config.env`.
      resumable: whether Gymnasium's copies keep their episodes under way, for a replay.
      flattens: whether observations are read as by an earlier release. See `ObservationEncoder`.
      draws: whether `picture` will be called.
    """
    require(settings.max_steps >= 0, f"env.max_steps must be at least 0, not {settings.max_steps}.")
    require(settings.workers >= 0, f"env.workers must be at least 0, not {settings.workers}.")
    for key, known in (("autoreset", _AUTORESET_MODES), ("vector", _VECTORS)):
        if settings[key] not in known:
            raise unknown(f"env.{key}", settings[key], known)
    if settings.make:
        return _users_own(settings, resumable=resumable, flattens=flattens, draws=draws)
    return _named(settings, resumable=resumable, flattens=flattens, draws=draws)


def _named(settings: ConfigDict, *, resumable: bool, flattens: bool, draws: bool) -> Simulator:
    gymnasium = library("gymnasium")
    # These import Gymnasium, which is optional.
    from rljax.control.simulators._gymnasium import Gymnasium
    from rljax.control.simulators._gymnax import Gymnax
    from rljax.control.simulators._point_maze import PointMazes
    from rljax.control.simulators._vectors import EntryPoint, EnvPool

    if settings.name == PointMazes.name:
        return PointMazes(settings)
    if settings.name.startswith(EnvPool.PREFIX):
        return EnvPool(settings, flattens=flattens, draws=draws)
    env_modules.find_in_current_folder(settings.name)
    prefix, colon, _ = settings.name.partition(":")
    if colon and prefix in _LIBRARIES:
        return importlib.import_module(f"{__package__}._{prefix}").named(settings)
    in_gymnax = [] if colon else library("gymnax").registered_envs
    if settings.name in in_gymnax:
        return Gymnax.named(settings, flattens)
    if not colon and settings.name not in gymnasium.registry:
        if settings.name.startswith(_OF_ROBOTICS):
            library("gymnasium_robotics", extra="robotics")  # importing it registers its environments
        if settings.name not in gymnasium.registry:
            raise unknown("environment", settings.name, {PointMazes.name, *in_gymnax, *gymnasium.registry})
    if settings.vector == "vector_entry_point":
        return EntryPoint(settings, flattens=flattens, draws=draws)
    return Gymnasium(settings, None, resumable=resumable, flattens=flattens, draws=draws)


def _users_own(settings: ConfigDict, *, resumable: bool, flattens: bool, draws: bool) -> Simulator:
    gymnasium = library("gymnasium")
    # These import Gymnasium, which is optional. None imports the library that it adapts.
    from rljax.control.simulators import _jaxmarl, _pettingzoo, _seats
    from rljax.control.simulators._gymnasium import Gymnasium
    from rljax.control.simulators._gymnax import Gymnax
    from rljax.control.simulators._playground import Playground

    name = function_name(settings.make.fn)
    require(
        settings.name == name,
        f"env.name is {settings.name!r}, but this experiment makes its own environment with {name}. Leave it alone.",
    )
    args, fixed_players = _seats.split_args(settings.args.to_dict())
    make = functools.partial(settings.make.fn, **args)
    with making(name):
        made = make()
    if _jaxmarl.is_game(made):
        return _jaxmarl.JaxMARL(settings, made)
    if _pettingzoo.is_game(made):
        _check_makes_new_copies(name, made, make())
        return _pettingzoo.simulator(settings, make)
    require(not fixed_players, f"env.args fixes a player in a seat, but {name} makes no game of several players.")
    if isinstance(made, gymnasium.Env):
        _check_makes_new_copies(name, made, make())
        require(
            settings.vector != "vector_entry_point", f"{name} makes single copies, so env.vector must be sync or async."
        )
        return Gymnasium(settings, make, resumable=resumable, flattens=flattens, draws=draws)
    if isinstance(made, tuple) and len(made) == 2 and _is_gymnax(made[0]):  # as `gymnax.make` returns it
        return Gymnax(settings, *made, flattens)
    if hasattr(made, "mjx_model"):
        return Playground(settings, made)
    if _is_gymnax(made):
        return Gymnax(settings, made, made.default_params, flattens)
    raise UsageError(
        f"{name} must return one Gymnasium or gymnax environment, or one of MuJoCo Playground, JaxMARL or PettingZoo, "
        f"not a {type(made).__name__}."
    )


def _is_gymnax(env: object) -> bool:
    return hasattr(env, "default_params")  # gymnax's wrappers do not subclass its Environment


def _check_makes_new_copies(name: str, first: Any, second: Any) -> None:
    require(
        first.unwrapped is not second.unwrapped,
        f"{name} returns the same environment each time. It must make a new one, since many are stepped side by side.",
    )
    first.close()
    second.close()
