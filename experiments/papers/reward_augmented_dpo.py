"""Reward-Augmented Data Enhances Direct Preference Alignment of LLMs, arXiv:2410.08067."""

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits


def graded(row: Row) -> Row:
    """Scores become grades from 0 to 4, so that a goal is one token and has many pairs."""
    if "scores" not in row:
        return row
    return row | {"scores": [round(4 * score) for score in row["scores"]]}


_CONFIG = traits.config("reward_augmented_dpo", {"recipe.arrange.goal": "{}", "recipe.losses.policy.beta": 0.1})
_CONFIG.data.format = rljax.bind(graded)

CLAIM = Claim(
    paper="Reward-augmented DPO",
    statement=(
        "Putting each response's grade in the prompt, and then asking for the top grade, beats DPO on the same pairs."
    ),
    task=(
        "`traits`: both arms train on the same 1,024 pairs, in which a preferred response may be poor and a rejected "
        "one good."
    ),
    arms=[traits.arm("reward-augmented DPO", _CONFIG), traits.DPO],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["reward_augmented_dpo"],
    versions=3,
    note=(
        "A script grades the responses. Both arms have the same beta and the same number of updates. This small model "
        "does not learn to use the requested grade: every learning rate that changes the model lowers its reward, even "
        "with four times the steps."
    ),
)
