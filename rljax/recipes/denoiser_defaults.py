"""The methods of denoisers, and the config that their experiments start from. docs/denoisers.md describes each key."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import optax
from ml_collections import ConfigDict

from rljax import losses, optimizers
from rljax.config import leaves, node, override
from rljax.data.files import Limits
from rljax.diffusion import Sampler
from rljax.errors import require
from rljax.recipes._catalog import METHODS, Method, Settings
from rljax.recipes._online import bound
from rljax.recipes.diffusion import _policy_gradients, _preferences
from rljax.recipes.diffusion._builder import denoising, for_denoiser
from rljax.recipes.text_defaults import (
    COMPUTE,
    DEVICES,
    RUN,
    SCORING,
    Function,
    Rewards,
    by_name,
    checked_method_settings,
    maker,
    method_named,
    read_variant,
    reward_nodes,
    smoke_changes,
)
from rljax.training import term

_denoiser_method = functools.partial(Method, experiment="digits")

DENOISER_METHODS = {
    "ddpo": _denoiser_method(_policy_gradients.ddpo, "Training Diffusion Models with RL, arXiv:2305.13301"),
    "flow_grpo": _denoiser_method(_policy_gradients.flow_grpo, "Flow-GRPO, arXiv:2505.05470"),
    "dance_grpo": _denoiser_method(
        _policy_gradients.dance_grpo,
        "DanceGRPO, arXiv:2505.07818",
        settings={"sampler.noise": 0.3, "sampler.growing": False},
    ),
    "prdp": _denoiser_method(_policy_gradients.prdp, "Proximal Reward Difference Prediction, arXiv:2402.08714"),
    "diffusion_dpo": _denoiser_method(_preferences.diffusion_dpo, "Diffusion-DPO, arXiv:2311.12908"),
    "seppo": _denoiser_method(
        _preferences.seppo,
        "Semi-Policy Preference Optimization, arXiv:2410.05255",
        smoke_limits={"recipe.collect.round_steps": 2},
    ),
    "dragon": _denoiser_method(_preferences.dragon, "DRAGON, arXiv:2504.15217"),
}
SFT = "sft"
# The methods of language models that read only rewards and log-probabilities, and so serve a denoiser as they are.
SHARED_METHODS = (
    "grpo", "rloo", "reinforce_pp", "dr_grpo", "lite_ppo", "opo", "gdpo", "gspo", "sapo", "rec", "opmd", "asymre",
    "p3o", "copg", "tis", "decoupled_ppo",
)  # fmt: skip
# Importance sampling needs the ratio of a step's whole probability, and not its geometric mean over the dimensions.
_SHARED_SETTINGS: dict[str, Settings] = {name: {"sampler.summed": True} for name in ("tis", "decoupled_ppo")}

_NOT_FOR_PRETRAINING = ("steps", "epochs", "staleness", "rollout.", "optimizer.", "recipe.", "model.lora_")
_STARTS = ("init_from", "branch_from")
_SMOKE_LIMITS = {
    "steps": 3,
    "rollout.prompts": 4,
    "rollout.group_size": 4,
    "sampler.steps": 3,
    "eval.steps": 4,
    "eval.tasks": 4,
    "eval.samples": 2,
    "optimizer.warmup_steps": 0,
    "recipe.epochs": 2,
}
_SMOKE_NETWORK = {"width": 16, "depth": 1}


def denoiser_config(
    variant: str = "",
    *,
    method: str = "flow_grpo",
    rewards: Rewards = (),
    needs: Mapping[str, Function] | None = None,
    source: Function | None = None,
    settings: Settings | None = None,
    method_settings: Mapping[str, Settings] | None = None,
    pretraining: Settings | None = None,
    model: Function | None = None,
    optimizer: Callable[..., optax.GradientTransformation] | ConfigDict | None = None,
) -> ConfigDict:
    """Returns the config of an experiment in which a diffusion or flow model learns from rewards, preferences or data.

    Args:
      variant: comma-separated words: a method's name, and `smoke` for a run of seconds on a tiny network.
      method: the method to use if the variant names none. `sft` trains on the data with the plain denoising loss.
      rewards: reward functions, as a list or as a dict by name. `rewards.weighted` gives a function its weight.
      needs: the language models that rewards take as `models`, by name, such as a `rewards.judge` that reads images.
      source: `source(split)` returns the rows of "train" or "test". It is not used if `data.path` names a folder or a
        file. A row has a "prompt". It may also have an "image" or a "sample", or else a "chosen" and a "rejected"
        sample. The function may take `kind`, the kind of rows that the method needs: "prompts", "samples" or "pairs".
      settings: the experiment's own defaults, by dotted key.
      method_settings: further defaults, by the name of the method that they apply to.
      pretraining: the settings of a first phase, "denoising", which trains the model on the data. The method then runs
        in a second phase, "rl". The first phase also takes `settings`, except for the keys of the recipe, the run's
        length, the batch, the optimizer and LoRA.
      model: makes a Flax module `network(x, time, label)`, as `models.Denoiser` describes, and replaces `model.name`.
        The function may take `seed`, `shape` and `labels`.
      optimizer: `optimizer(learning_rate)` returns an optax transformation, which replaces AdamW.
    """
    known = _all_methods()
    method, smoke = read_variant(variant, known, method)
    chosen = method_named(method, known)
    settings = settings or {}
    require(model is None or "model.name" not in settings, "Give either `model` or the setting model.name, not both.")

    def made(entry: Method, *changes: Settings) -> ConfigDict:
        config = _defaults(entry.recipe(), by_name(rewards), source)
        config.needs = {name: bound(fn) for name, fn in (needs or {}).items()}
        if model is not None:
            config.model.name = ""
            config.model.make = maker("model", model)
        if optimizer is not None:
            config.optimizer.make = maker("optimizer", optimizer)
        for each in (entry.settings, *changes):
            config = override(config, each)
        return _smoke(config, entry) if smoke else config

    own = checked_method_settings(method_settings, known).get(method, {})
    if pretraining is None:
        return made(chosen, settings, own)
    shared = {key: value for key, value in leaves({**settings, **own}) if not key.startswith(_NOT_FOR_PRETRAINING)}
    if method == SFT:
        return made(known[SFT], shared, pretraining, own)
    second = made(chosen, settings, own, dict.fromkeys(_STARTS, ""))
    return node(phases=dict(denoising=made(known[SFT], shared, pretraining), rl=second))


def _all_methods() -> dict[str, Method]:
    """Every method that can train a denoiser, by name."""
    methods = DENOISER_METHODS | {SFT: _denoiser_method(denoising, METHODS[SFT].paper)}
    for name in SHARED_METHODS:
        recipe = functools.partial(_shared_recipe, METHODS[name])
        methods[name] = _denoiser_method(recipe, METHODS[name].paper, settings=_SHARED_SETTINGS.get(name, {}))
    return methods


def _shared_recipe(method: Method) -> ConfigDict:
    """The recipe of a language model's method, adapted to a denoiser."""
    recipe = for_denoiser(method.recipe())
    if "entropy" in recipe.losses:  # a step's entropy is the sampler's, whatever the weights are
        del recipe.losses["entropy"]
    if "kl" in recipe.losses:  # a Gaussian step's KL need not be estimated
        estimated = recipe.losses.kl
        recipe.losses.kl = term(losses.step_kl, coef=estimated.coef, weights=estimated.weights, rowwise=True)
    return recipe


def _defaults(recipe: ConfigDict, rewards: Mapping[str, Function], source: Function | None) -> ConfigDict:
    return node(
        **RUN,
        model=dict(name="mlp", args={}, make=None, process="", shape=(), lora_rank=0, lora_alpha=0.0, lora_targets=""),
        data=dict(
            path="",
            eval_path="",
            source=source and bound(source),
            encoding="utf-8",
            columns="",
            image_folder="",
            image_urls=False,
            shares={},
            curriculum="",
            holdout=0.1,
            **dataclasses.asdict(Limits()),
        ),
        rewards=reward_nodes(rewards),
        needs={},
        recipe=recipe,
        rollout=dict(prompts=16, group_size=8),
        sampler=dataclasses.asdict(Sampler()) | {"guidance": 1.0},
        optimizer=optimizers.DEFAULTS | {"learning_rate": 1e-4},
        compute=COMPUTE,
        mesh=dict(fsdp=0),
        distributed=DEVICES["distributed"],
        eval=dict(every=0, tasks=64, samples=8, steps=0, temperature=1.0, rlg=1.0, reward=""),
        **SCORING,
        checkpoint=dict(every=0, minutes=10.0, keep=2, best=True),
        log=dict(samples=4, sample_bytes=500_000, wandb=""),
    )


def _smoke(config: ConfigDict, method: Method) -> ConfigDict:
    """The config, shrunk to a run of seconds. A network of the user's own stays as it is."""
    config = override(config, smoke_changes(config, method, _SMOKE_LIMITS))
    if not config.model.make:
        config.model.name = "mlp"
        config.model.args = _SMOKE_NETWORK
    return config
