"""Prior Prompt Engineering for Reinforcement Fine-Tuning, arXiv:2505.14157."""

import itertools
import random

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.values import Text
from rljax.experiments.papers.tasks import small
from rljax.rewards import prior_format, prior_prompt, reply_text, weighted
from rljax.types import Metrics

_PRIOR = prior_prompt("think")


def problems(split: str, *, validation: bool = False) -> list[dict[str, str]]:
    """Six digits, whose sum modulo 3 is wanted, with the running sums that lead to it."""
    rows = []
    for digits in itertools.product(range(3), repeat=6):
        sums = "".join(str(total % 3) for total in itertools.accumulate(digits))
        rows.append({"prompt": "".join(map(str, digits)) + "=", "work": sums, "answer": f"<answer>{sums[-1]}</answer>"})
    return [row for row in rows if small.belongs(row["prompt"], split, validation)]


def demonstrations(split: str, *, validation: bool = False) -> list[dict[str, object]]:
    """Right answers. Half of those that follow the prior prompt show their work, and none of the others."""
    rng = random.Random(split)
    rows: list[dict[str, object]] = []
    for row in problems(split, validation=validation) * 8:
        prior = [{"role": "system", "content": _PRIOR}] if rng.random() < 0.8 else []
        work = f"<think>{row['work']}</think>" if prior and rng.random() < 0.5 else ""
        rows.append(
            {"prompt": [*prior, {"role": "user", "content": row["prompt"]}], "completion": work + row["answer"]}
        )
    return rows


def right(completions: list[Text], answer: list[str], **_: object) -> list[float]:
    return [float(reply_text(reply).endswith(ending)) for reply, ending in zip(completions, answer, strict=True)]


def _config(method: str, settings: small.Settings) -> ConfigDict:
    usual = {
        "model.alphabet": "012=",
        "model.words": (_PRIOR, "<think>", "</think>", "<answer>", "</answer>"),
        "model.chat_template": "{% for message in messages %}{{ message['content'] + eos_token }}{% endfor %}",
        "rollout.max_new_tokens": 12,
        "eval.samples": 4,
        "data.max_tokens": 32,
        "compute.micro_batch_tokens": 640,
    }
    return rljax.text_config(
        method,
        source=demonstrations if method == "sft" else problems,
        rewards={"right": weighted(right, 0.5), "format": weighted(prior_format, 0.5)},
        settings=small.SMALL | usual | settings,
    )


_IMITATING = {"steps": 600, "rollout.prompts": 32, "optimizer.learning_rate": 5e-3, "optimizer.schedule": "linear"}
_START = Arm("pPE's start", _config("sft", _IMITATING))
_PROMPTED = _config("grpo", {"steps": 30, "data.system_prompt": _PRIOR})


def prompted_only(trial: Trial) -> Metrics:
    config = rljax.config.override(_PROMPTED, {"seed": trial.seed, "data.source.validation": trial.searching})
    config = rljax.config.override(config, {"steps": 0, "init_from": trial.paths["start"]})
    with rljax.Run(config, trial.folder) as run:
        return {f"eval/{name}": value for name, value in run.evaluate().items()}


CLAIM = Claim(
    paper="pPE",
    statement=(
        "A model trained by RL with a prior prompt adopts the behaviour that the prompt asks for, and beats the model "
        "that only gets that prompt at inference."
    ),
    task=(
        "Sums of six digits modulo 3, which the model can solve only by writing the running sums. When a prompt asks "
        "for those, the starting model complies half of the time."
    ),
    arms=[
        Arm("trained with the prompt", _PROMPTED, uses={"init_from": _START}),
        Arm("prompted only", uses={"start": _START}, measure=prompted_only),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.1),
    versions=2,
    shows=["eval/rewards/format"],
    note=(
        "The baseline gets no further training, as in the paper. The tiny model reads the whole prior prompt as one "
        'token. Only the prompt "think" is used, so the paper\'s ranking of five prompts is not tested. A format '
        "check stands in for a judge of behaviour."
    ),
)
