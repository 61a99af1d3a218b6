"""CoMAS: Co-Evolving Multi-Agent Systems via Interaction Rewards, arXiv:2510.08529."""

import statistics

from rljax import runtime
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import rechecking
from rljax.types import Metrics

_SETTINGS = {
    "steps": 30,
    "rollout.prompts": 32,
    "rollout.group_size": 2,
    "optimizer.learning_rate": 3e-4,
    "recipe.collect.rounds": 1,
    "recipe.collect.criticising": "{question}{solution}?",
    "recipe.collect.scoring": {"template": "{prompt}{responses}?{critique}!", "item": "{text}", "label": ""},
}


def untrained(trial: Trial) -> Metrics:
    rows = rechecking.largest("test", "prompts", validation=trial.searching)
    replies = runtime.load_reader(trial.paths["start"]).replies([row["prompt"] for row in rows], 2, trial.seed)
    return {"eval/score": statistics.fmean(rechecking.right(replies, [row["answer"] for row in rows]))}


CLAIM = Claim(
    paper="CoMAS",
    statement=(
        "Agents that are rewarded only by each other's scores of their solutions and critiques improve as solvers."
    ),
    task=(
        "Find the largest of five digits. The starting model is more careful as a critic than as a solver, and as a "
        "scorer it follows the critique. No reference answer or script gives a reward."
    ),
    arms=[
        Arm("CoMAS", rechecking.largest_config("comas", _SETTINGS), {"init_from": rechecking.LARGEST_START}),
        Arm("untrained", uses={"start": rechecking.LARGEST_START}, measure=untrained),
    ],
    figure="Held-out accuracy of a single agent, averaged over the two agents",
    rule=Beats(0.05),
    methods=["comas"],
    shows=["train/roles/score"],
    note="A discussion has one round, so no solver sees an earlier round. The paper's other baselines are not run.",
)
