"""The builder of recipes that train a verifier: a model that scores a solution after each of its steps, or tokens."""

from collections.abc import Callable, Mapping
from typing import Unpack

from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import losses
from rljax.collection.reader import Loaded
from rljax.config import bind
from rljax.evaluation.first_error import first_error
from rljax.learners import term
from rljax.learners.learner import START
from rljax.learners.sources import LabelledSamples, WrittenSteps, as_written
from rljax.policies import making
from rljax.policies.decoder import SCRATCH
from rljax.recipes._offline import run_of
from rljax.recipes._online import Bindable, OnlineOptions, bound, online, with_settings


def verifying(
    loss: ConfigDict,
    *,
    summary: str,
    collect: Bindable | None = None,
    report: Bindable = first_error,
    scorer: bool = True,
    derive: Mapping[str, Bindable] | None = None,
    **more: Unpack[OnlineOptions],
) -> ConfigDict:
    """Returns a recipe that trains a verifier, a model that scores each step of a solution. See docs/search.md.

    Args:
      loss: a term, such as one from `stepwise_term`.
      summary: how the steps' scores make the solution's score: "min", "product", "last" or "least_gain". It is empty
        for a model that scores every token.
      collect: a collector that labels the samples of the model `solver`. Without one, the verifier learns from rows of
        the kind "steps".
      report: a function that computes an evaluation's metrics from the held-out `scores` [N, T] and other arrays.
      scorer: false trains a language model, whose scores are its log-ratio to the reference.
      derive: as for `online`.
      **more: as for `online`.
    """
    more.setdefault("models", dict(solver=starting_model))
    recipe = online(derive=derive or {}, losses=dict(steps=loss), collect=collect or as_written, **more)
    settings = dict(scorer=scorer, summary=summary, report=bound(report))
    if collect:
        return with_settings(recipe, source=bind(LabelledSamples), **settings)
    return with_settings(recipe, source=bind(WrittenSteps), kind="steps", arrange=None, **settings)


def stepwise_term(loss: Callable[..., object]) -> ConfigDict:
    """A term for a loss on steps, such as `losses.step_cross_entropy`, in which every labelled step counts the same."""
    return term(loss, weights=losses.labelled_step_mean, rowwise=True)


def starting_model(config: ConfigDict, *, path: str = "") -> str | Callable[[Mesh], Loaded]:
    """For `recipe.models`: the model at `path`, or else the one that the run starts from.

    It returns that model's name or path; or, if the run makes its model anew, a function that makes the same one.
    """
    start = config.init_from or (config.needs[START].path if START in config.needs else "")
    if start:
        return start
    if not config.model.make and config.model.name != SCRATCH:
        return config.model.name
    policy = making.of_config(config.model, seed=config.seed).policy
    return lambda mesh: Loaded(policy.holding(*policy.init(mesh, config.seed)), policy.tokenizer)


def verifier_run(config: ConfigDict, recipe: ConfigDict, steps: int, learning_rate: float, prompts: int) -> ConfigDict:
    """As `run_of`, for a `verifying` recipe. The run keeps the `needs` and the sampling settings of `config`."""
    run = run_of(config, recipe, steps, learning_rate, prompts)
    run.needs = {name: node for name, node in config.needs.items() if name != "verifier"}
    if recipe.kind == "prompts":
        run.rollout.temperature = config.rollout.temperature
        run.eval.reward = config.eval.reward
    return run
