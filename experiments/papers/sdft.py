"""Self-Distillation Enables Continual Learning, arXiv:2601.19897."""

import statistics

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import ciphers
from rljax.learners import Reader
from rljax.types import Metrics

_NEW = ciphers.UNKNOWN[0]
# One response for each prompt, as the authors sample, so that both arms train on as many.
_SETTINGS = {
    "steps": 240,
    "optimizer.schedule": "linear",
    "rollout.prompts": 32,
    "rollout.group_size": 1,
    "data.source.letters": _NEW,
}


def both_skills(trial: Trial) -> Metrics:
    assert trial.run
    reader = Reader(*trial.run.model())
    metrics = {}
    for name, letters in (("old skill", ciphers.KNOWN), ("new skill", _NEW)):
        rows = ciphers.problems("test", letters=letters, validation=trial.searching)[:128]
        replies = reader.replies([row["prompt"] for row in rows], trial.run.config.rollout.max_new_tokens, trial.seed)
        metrics[name] = statistics.fmean(ciphers.right(replies, [row["solution"] for row in rows]))
    return metrics


def _arm(name: str, method: str, settings: dict[str, object]) -> Arm:
    return Arm(name, ciphers.config(method, _SETTINGS | settings), {"init_from": ciphers.START}, measure=both_skills)


CLAIM = Claim(
    paper="SDFT",
    statement=(
        "Distilling from a copy of the model that is shown each demonstration learns a new skill and keeps the old "
        "ones better than SFT on the same demonstrations."
    ),
    task=(
        "`ciphers`: a model that knows six letters is taught six more. The demonstrations are bare answers, whereas "
        "the model normally shows its work."
    ),
    arms=[_arm("SDFT", "sdft", {"recipe.collect.hint": ciphers.HINT}), _arm("SFT", "sft", {})],
    figure="Mean of the held-out accuracies on the old letters and the new",
    metric=lambda metrics: (metrics["old skill"] + metrics["new skill"]) / 2,
    rule=Beats(0.05),
    methods=["sdft"],
    versions=3,
    shows=["old skill", "new skill"],
    note=(
        "The starting model was trained to use an answer given in its prompt, which a large model does without "
        "training. SFT forgets the old letters on every seed. SDFT keeps more of them, but learns the new ones "
        "unevenly."
    ),
)
