"""The configs of runs that train a judge."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from rljax.config import bind, override
from rljax.errors import require
from rljax.recipes._offline import reading_file, run_of, sft
from rljax.recipes._online import bound
from rljax.recipes.text_defaults import Function, text_config
from rljax.rewards.judge_forms import form_of, require_recordable
from rljax.rewards.judge_training import KINDS, judge_rows, right_verdict
from rljax.rewards.weights import weighted

_SETTINGS = {"eval.reward": "right_verdict", "eval.temperature": 0.0}


def judge_config(
    variant: str = "",
    *,
    form: Function,
    method: str = "sft",
    critique: str = "",
    scale: tuple[float, float] = (0.0, 1.0),
    partial: bool = False,
    settings: Mapping[str, object] | None = None,
    **more: object,
) -> ConfigDict:
    """The config of a run in which a language model learns to judge, from ordinary preferences or labelled rows.

    Its workdir then serves as the judge of `rewards.written_judge`, with the same `form`. `eval/score` is the share of
    held-out questions on which its likeliest reply is right. docs/judges.md has the details.

    Args:
      variant: as for `text_config`.
      form: such as `rljax.bind(rljax.rewards.pair_form, rubric=...)`.
      method: "sft" imitates the right verdicts, and any online method earns `rewards.right_verdict`.
      critique: a column with what SFT learns to write before the verdict. For rivals, it has a text on each.
      scale: the lowest and highest score that the data can have, for SFT of a `list_form`.
      partial: rewards the share of a verdict that is right, and not only a wholly right one.
      settings: as for `text_config`.
      **more: its other arguments, such as `source`, but not `rewards`.
    """
    require_recordable(form)
    form = bound(form)
    config = text_config(
        variant,
        method=method,
        rewards={"right_verdict": weighted(right_verdict, form=form, partial=partial)},
        settings=_SETTINGS | dict(settings or {}),
        **more,  # type: ignore[arg-type]
    )
    config.data.recast = _questions(config.rewards.right_verdict.form, critique, scale)
    return config


def _questions(form: ConfigDict, critique: str, scale: tuple[float, float]) -> ConfigDict:
    """The node of `data.recast`."""
    reads = KINDS[form_of(form).unit]
    return bind(judge_rows, form=override(form, {}), reads=reads, critique=critique, scale=tuple(scale))


def trained_judge(
    config: ConfigDict,
    *,
    path: str = "",
    labelled: str = "",
    critique: str = "",
    scale: tuple[float, float] = (0.0, 1.0),
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
) -> ConfigDict:
    """For `config.needs`: the judge at `path`, or else the run's own first model after SFT on right verdicts.

    It learns the form of the one reward that has a `form`, from the file `labelled`, or else from the run's own data.
    `critique` and `scale` are as for `judge_config`, and the sizes as for `run_of`.
    """
    judged = [reward for reward in config.rewards.values() if isinstance(reward, ConfigDict) and "form" in reward]
    require(len(judged) == 1, f"trained_judge needs exactly one reward with a form, and the run has {len(judged)}.")
    require(
        "env" in config,
        "trained_judge starts from the run's language model, and a denoiser's run has none. Train the judge "
        "separately with judge_config, and give its path.",
    )
    form = bound(judged[0].form)
    sampling = {"eval.samples": 1, "correct.reward": "", "rollout.max_new_tokens": judged[0].get("max_new_tokens", 512)}
    run = override(run_of(config, sft(), steps, learning_rate, prompts), _SETTINGS | sampling)
    run = override(run, {"rollout.stop": (), "rollout.carry_over": 0})
    if labelled:
        run = reading_file(run, labelled)
        run.data.source = None
        run.data.format = None
        run.env.make = None
    run.rewards = {"right_verdict": weighted(right_verdict, form=form)}
    run.data.recast = _questions(form, critique, scale)
    return run
