"""Turning a recipe into one for a denoiser, and plain denoising from data."""

from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind
from rljax.errors import require, unknown
from rljax.learners import PolicyLearner, term
from rljax.learners.sources.denoised import Denoised, noised_data
from rljax.recipes._online import online, with_settings

_KINDS = ("prompts", "samples", "pairs")
_ONLY_FOR_TEXT = ("critic", "head", "readouts", "trainers", "models")


def for_denoiser(recipe: ConfigDict, *, kind: str = "prompts", process: str = "") -> ConfigDict:
    """Makes a recipe from `online`, such as `rloo()`, train a denoiser. Its tokens are then steps of denoising.

    Its collector gets a `collection.PathRollout` as `rollout`. A loss can ask for `logprobs`, and for `means`, with
    their old and reference versions. docs/denoisers.md lists the other arrays.

    Args:
      recipe: without a critic, a head, readouts or other models.
      kind: what it needs of each row: only its "prompts", its "samples", or "pairs" of a chosen and a rejected one.
      process: "flow" or "diffusion", if it is only for one of them.
    """
    if kind not in _KINDS:
        raise unknown("kind of a denoiser's data", kind, _KINDS)
    require(recipe.kind == "prompts", "A denoiser's recipe must be made by `online`.")
    for key in _ONLY_FOR_TEXT:
        require(not recipe[key], f"This recipe has {key!r}, which only a language model offers.")
    return with_settings(
        recipe, learner=PolicyLearner, source=bind(Denoised), kind=kind, denoises=True, process=process
    )


def denoising() -> ConfigDict:
    """Learning from data by the denoising loss, which is to a denoiser what SFT is to a language model.

    A tenth of the labels are hidden, so that the model can be guided.
    """
    terms = dict(policy=term(losses.negative_log_likelihood, rowwise=True))
    return for_denoiser(online(collect=noised_data, derive={}, losses=terms), kind="samples")
