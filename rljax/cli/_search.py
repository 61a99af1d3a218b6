"""The flags of a search, which `eval` and `sample` share."""

import argparse
import dataclasses
import os
from typing import Any

from rljax.errors import require

_SETTINGS = ("budget", "width", "summary", "strength")
_MODELS = ("verifier", "base")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("search and guided decoding")
    group.add_argument("--search", help="single, majority, best_of_n, weighted, beam, dvts, mcts, vas or rlg")
    group.add_argument(
        "--verifier", help="the model that scores solutions: a workdir, or a Hugging Face name or folder"
    )
    group.add_argument("--base", help="for rlg: the model before training, given in the same way")
    group.add_argument("--budget", type=int, help="samples for each task (16)")
    group.add_argument("--width", type=int, help="branches of a prefix (4)")
    group.add_argument("--summary", help="min, product or last: a solution's score from its steps'")
    group.add_argument("--strength", type=float, help="of vas and rlg (1)")
    group.add_argument("--separator", help="what ends a step; \\n is a newline (the run's, or else \\n\\n)")


def with_flags(config: Any, a: argparse.Namespace) -> Any:
    """A run's config, with the settings and the models that the flags name."""
    from rljax import config as configs
    from rljax import rewards
    from rljax.evaluation import searching

    changes = {f"search.{name}": getattr(a, name) for name in _SETTINGS} | {"search.methods": a.search}
    if a.separator is not None:
        separator = a.separator.replace("\\n", "\n")
        changes |= {"boundaries.separator": separator, "boundaries.length": 0, "boundaries.unlikely": 0}
    changes = {key: value for key, value in changes.items() if value is not None}
    require("search" in config or not (changes or a.verifier or a.base), "A control agent cannot search.")
    config = configs.override(config, changes)
    for name in (name for name in _MODELS if getattr(a, name)):
        require(name in searching.needed(config.search), f"Nothing would use --{name}. Name a search with --search.")
        own = config.recipe.models if name in config.recipe.models else config.needs
        own[name] = configs.bind(rewards.pretrained, path=getattr(a, name))
    return config


def for_sampling(a: argparse.Namespace) -> tuple[Any, str]:
    """The parts of a config that a search reads. If the workdir holds a verifier, also where its solver is."""
    from rljax import config as configs
    from rljax import rewards
    from rljax.evaluation import searching
    from rljax.runtime.workdir.folder import Workdir
    from rljax.sampling import Boundaries

    header = Workdir(a.workdir).header() if a.workdir else {"config": {}}
    saved = dict(configs.leaves(header["config"]))
    solver = ""
    boundaries = header["config"].get("boundaries", dataclasses.asdict(Boundaries()))
    config = configs.node(search=searching.DEFAULTS, boundaries=boundaries, needs={}, recipe={"models": {}})
    if "recipe.models.solver.path" in saved:
        named = saved["recipe.models.solver.path"] or saved["init_from"] or saved.get("needs.start.path")
        solver = named or (os.path.join(a.workdir, "start") if "needs.start.path" in saved else saved["model.name"])
        moved = os.path.join(header.get("directory", ""), solver)
        solver = moved if named and os.path.exists(moved) else solver
        require(solver != "scratch", f"{a.workdir} holds a verifier, whose solver had random weights and was not kept.")
        config.needs.verifier = configs.bind(rewards.pretrained, path=a.workdir)
    config = with_flags(config, a)
    require(a.samples >= 1, f"The number of responses must be at least 1, not {a.samples}.")
    require(len(searching.methods(config.search)) <= 1, "`rljax sample` takes one search at a time.")
    config.search.methods = "".join(searching.methods(config.search))
    searching.check(config.search, set(config.needs))
    return config, solver


def of_prompt(a: argparse.Namespace, config: Any, sampler: Any, model: Any, prompt: Any, template: Any) -> Any:
    """A `Search` with a task for each of the samples wanted."""
    import jax

    from rljax import runtime, sampling
    from rljax.evaluation import searching

    rule = sampling.Boundaries(**config.boundaries)
    readers = {}
    for name in searching.needed(config.search):
        reader = runtime.load_reader(config.needs[name].path)
        readers[name] = dataclasses.replace(reader, template_args=template.forms.jinja.args)
        searching.compare_steps(readers[name], rule)
    prompts = [prompt] * a.samples
    key = jax.random.key(a.seed)
    tokens = [template.encode(prompt)] * a.samples
    return searching.Search(config.search, sampler, model, prompts, tokens, key, rule, readers, [template] * a.samples)
