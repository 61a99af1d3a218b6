"""Toward Evaluative Thinking: Meta Policy Optimization with Evolving Reward Models, arXiv:2504.20157."""

import random
import re

from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits
from rljax.rewards import ScriptedJudge, weighted

_FIRST_RUBRIC = "principle"
_FORM = rljax.bind(
    rljax.rewards.score_form,
    template="{rubric};{principle};{responses}",
    item="{text}",
    rubric=_FIRST_RUBRIC,
    low=0,
    high=100,
)


def _by(criteria: list[str], text: str, principle: str) -> float:
    if not traits.is_well_formed(text):
        return 0.0
    variety = traits.merit(text, "V+") if "variety" in criteria else 1.0
    return traits.merit(text, principle) * variety


def quality(completions: list[str], principle: list[str]) -> list[float]:
    """What is really wanted: a reply that follows its principle, and does not repeat its letters."""
    return [_by(["variety"], text, wanted) for text, wanted in zip(completions, principle, strict=True)]


def _score(question: str, rng: random.Random) -> str:
    rubric, principle, text = question.split(";")
    return f"Score: {round(100 * _by(rubric.split(), text, principle))}"


def _rewrite(question: str, rng: random.Random) -> str:
    """Adds a criterion once it has seen a high score for a repetitive reply. To merge, it keeps every criterion."""
    criteria = " ".join(re.findall(r"<(?:rubric|draft)>\n(.*)\n", question)).split()
    sample = re.search(r"<response>\n(.*)\n</response>\s*<score>(.*)</score>", question)
    if sample and float(sample[2]) > 0.8 and traits.merit(sample[1], "V+") < 0.4:
        criteria.append("variety")
    return f"<rubric>{' '.join(dict.fromkeys(criteria))}</rubric>"


def judge(*, path: str = "") -> ScriptedJudge:
    return ScriptedJudge(_score)


def meta_judge(*, path: str = "") -> ScriptedJudge:
    return ScriptedJudge(_rewrite)


def _config(rewrites: bool) -> ConfigDict:
    settings = traits.SAMPLING | {
        "steps": 32,
        "eval.tasks": 128,
        "recipe.minibatches": 1,
        "optimizer.learning_rate": 1e-3,
    }
    config = traits.config("ppo", settings, principles=("E+", "E-", "O+"))
    config.rewards = {"quality": weighted(quality, 0.0), "judge": weighted(rljax.rewards.written_judge, form=_FORM)}
    config.eval.reward = "quality"
    config.needs = {"judge": rljax.bind(judge)}
    if rewrites:
        config.needs.meta_judge = rljax.bind(meta_judge)
        config.recipe.collect = rljax.bind(rljax.recipes.rewriting_rubric, rubric=_FIRST_RUBRIC, every=8)
    return config


CLAIM = Claim(
    paper="Meta Policy Optimization",
    statement=(
        "A second model that rewrites the judge's rubric during PPO closes the loopholes that the policy exploits."
    ),
    task="`traits`, with an initial rubric that a response can satisfy by repeating one letter.",
    arms=[traits.arm("rewritten rubric", _config(True)), traits.arm("fixed rubric", _config(False))],
    figure="True quality of responses to held-out prompts, which includes their variety",
    rule=Beats(0.05),
    shows=["eval/rewards/judge"],
    note=(
        "The judge and the rewriter are scripts, so this tests the training loop and not a model's skill at rewriting. "
        "The rewriter knows the missing criterion, and adds it when it sees a repetitive response with a high score."
    ),
)
