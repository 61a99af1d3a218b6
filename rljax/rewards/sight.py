"""Refusing a judge or a reward model that cannot see the images that it would be shown."""

from collections.abc import Iterable, Mapping
from typing import Any

from rljax import images
from rljax.data import sets
from rljax.data.json_rows import Row
from rljax.rewards.failures import CannotSee
from rljax.rewards.judge_forms import form_of
from rljax.rewards.scorer import Scorer


def check_blind_model(name: str, scorer: Scorer, rows: Iterable[Row]) -> None:
    """Refuses the model of this name, which cannot see, if a reward shows it the prompt of a row that has an image.

    Only the rewards that ship say which models they use. Any other's is refused when it is first shown an image.
    """
    with_images = {sets.name_of(row) for row in rows if images.within(row["prompt"])}
    for reward in sorted({reward for set_name in with_images for reward in scorer.applying_to(set_name)}):
        stage = scorer.stages[reward]
        if not hasattr(stage.fn, "shows_prompts_to") or not _shows_prompt(stage.settings):
            continue
        for setting in stage.fn.shows_prompts_to:
            named = stage.settings.get(setting, ())
            if name in ([named] if isinstance(named, str) else named):
                raise CannotSee(
                    f"The prompts have images, and the reward {reward!r} shows them to the model of needs.{name}, "
                    "which cannot see images. Use a vision-language model there."
                )


def _shows_prompt(settings: Mapping[str, Any]) -> bool:
    """Whether a reward shows its model the prompt. A judge's form or template may leave it out."""
    if "form" in settings:
        return form_of(settings["form"]).shows_prompt
    return "{prompt}" in settings.get("template", "{prompt}")
