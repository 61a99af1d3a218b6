"""The runs that a control agent may need before its own, for `config.needs`."""

from ml_collections import ConfigDict

from rljax.config import leaves, override

_SHARED = (
    "seed",
    "compile_cache",
    "env.args.",
    "env.max_steps",
    "env.vector",
    "env.autoreset",
    "env.replay",
    "mesh.",
    "distributed.",
)


def recording(config: ConfigDict, *, path: str = "", evaluations: int = 10, episodes: int = 20) -> ConfigDict:
    """Episodes of mixed quality: those of a PPO agent, exploring, at even intervals while it learns."""
    run = _like(config, "ppo")
    own = {"eval.every": max(run.steps // max(evaluations, 1), 1), "eval.episodes": episodes, "log.samples": episodes}
    return override(run, own | {"seeds": 1, "eval.record": True, "eval.explore": True})


def cloned_policy(config: ConfigDict, *, path: str = "") -> ConfigDict:
    """A `bc` run on the same episodes."""
    same = ("seeds", "model.", "data.path", "normalize.observations", "needs.episodes.")
    return override(_like(config, "bc"), {key: x for key, x in leaves(config) if key.startswith(same)})


def _like(config: ConfigDict, method: str) -> ConfigDict:
    shared = {key: x for key, x in leaves(config) if key.startswith(_SHARED)}
    return override(config.env.defaults(config.env.name, method), shared)
