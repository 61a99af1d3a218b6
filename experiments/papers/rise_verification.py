"""Trust, But Verify: A Self-Verification Approach to RL with Verifiable Rewards, arXiv:2505.13445."""

import statistics

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import guesses
from rljax.learners import Reader
from rljax.types import Metrics

_TOKENS = 48_000
_SETTINGS = {"steps": 300, "recipe.minibatches": 1}
_GRADING = {"recipe.collect.request": guesses.GRADE, "recipe.collect.share": 0.5}


def grading(trial: Trial) -> Metrics:
    """Grades a right and a wrong solution to each task, so that always giving full marks scores a half."""
    assert trial.run
    prompts = []
    grades = []
    for row in guesses.problems("test", validation=trial.searching) * 2:
        solutions = (row["answer"], guesses.opposite(row["answer"]))
        prompts += [row["prompt"] + guesses.GRADE + guesses.boxed(solution) for solution in solutions]
        grades += [guesses.RIGHT_GRADE, guesses.WRONG_GRADE]
    replies = Reader(*trial.run.model()).replies(prompts, trial.run.config.rollout.max_new_tokens, trial.seed)
    return {"grading": statistics.fmean(guesses.right(replies, grades))}


def _arm(name: str, method: str, settings: dict[str, object]) -> Arm:
    return Arm(name, guesses.config(method, _SETTINGS | settings), {"init_from": guesses.START}, _TOKENS, grading)


CLAIM = Claim(
    paper="RISE (self-verification)",
    statement=(
        "A model that is also rewarded for grading its own solutions learns to tell correct from incorrect ones, which "
        "RL on solutions alone does not teach."
    ),
    task=(
        "`guesses`. The starting model checks a solution, and then mostly gives it full marks whatever the check found."
    ),
    arms=[_arm("RISE", "rise_verification", _GRADING), _arm("PPO", "ppo", {})],
    figure="Accuracy in grading held-out solutions, of which half are right",
    metric="grading",
    rule=Beats(0.1),
    methods=["rise_verification"],
    versions=3,
    note=(
        "RISE samples half as many grades as solutions here, and the paper's default is an eighth. The paper also "
        "reports a small gain in solving, which this task cannot show."
    ),
)
