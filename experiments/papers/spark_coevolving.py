"""SPARK: Synergistic Policy And Reward Co-Evolving Framework, arXiv:2509.22624."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import rechecking

_TOKENS = 16_000
_SETTINGS = {
    "steps": 400,
    "rollout.prompts": 16,
    "rollout.group_size": 4,
    "recipe.losses.kl.coef": 0.0,
    "recipe.evaluate.retries": 1,
    "recipe.collect.reflecting": "{question}!{attempt}",
    "recipe.collect.grading": {"template": "{prompt}?{responses}", "item": "{text}", "label": "", "words": ("0", "1")},
    "recipe.collect.comparing": {"template": "{prompt}<{responses}", "item": "{text}", "label": "", "separator": ""},
}


def _arm(name: str, share: float) -> Arm:
    config = rechecking.parities_config("spark", _SETTINGS | {"recipe.collect.share": share})
    return Arm(name, config, {"init_from": rechecking.PARITIES_START}, _TOKENS)


CLAIM = Claim(
    paper="SPARK (co-evolving)",
    statement=(
        "A model that is also trained to judge and correct its own checked samples gains more from self-correction at "
        "test time than a model that GRPO has trained only to solve."
    ),
    task=(
        "Parity problems that the model cannot solve in one step. The starting model checks an answer, and then mostly "
        "keeps it."
    ),
    arms=[_arm("SPARK", 0.5), _arm("GRPO", 0.0)],
    figure="Held-out accuracy after the model has judged its answer, and corrected it once if it seemed wrong",
    rule=Beats(0.1),
    methods=["spark"],
    shows=["eval/roles/solver/reward", "eval/roles/grader/accuracy"],
    note=(
        "The model is its own judge, and both arms judge and correct at test time. The paper also reports a gain in "
        "first answers, which this task cannot show. The budget gives SPARK about 34 steps. In that time its "
        "correction rewards rise, but it does not learn to grade, so it also changes correct answers. A longer run was "
        "not tried."
    ),
)
