"""Math-Shepherd: Verify and Reinforce LLMs Step-by-step without Human Annotations, arXiv:2312.08935."""

from collections.abc import Sequence

from rljax import sampling
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import sums
from rljax.types import Metrics


def voting(trial: Trial) -> Metrics:
    """The start's majority vote, among the very samples that the verifier of this seed chooses from."""
    rows = sums.some_problems(trial, "test", even=True)
    generate = sums.brancher(rows, trial.paths["start"], trial.seed)

    def answers(solutions: Sequence[sampling.Solution]) -> list[str]:
        return [generate.texts(solution)[-1] for solution in solutions]

    found = sampling.majority_vote(generate, answers, [sampling.Solution(task) for task in range(len(rows))], budget=8)
    right = sums.right_answer(answers([each.best for each in found]), [row["terms"] for row in rows])
    return {"best_of_8": sum(right) / len(right)}


CLAIM = Claim(
    paper="Math-Shepherd",
    statement=(
        "A process reward model whose labels come from sampled completions, with no human labelling, selects correct "
        "solutions more often than self-consistency."
    ),
    task=(
        "Sums of five even digits, one step a line. The policy makes some errors more than half of the time, so a "
        "majority vote repeats them."
    ),
    arms=[sums.MATH_SHEPHERD, Arm("Majority vote", uses={"start": sums.EVEN_START}, measure=voting)],
    figure="Held-out accuracy of the answer chosen from 8 samples",
    metric="best_of_8",
    rule=Beats(0.1),
    methods=["math_shepherd"],
    versions=2,
    note=(
        "The vote needs no training, so the verifier's training samples are an extra cost. The paper's RL, and its "
        "comparison with an outcome reward model, are not reproduced."
    ),
)
