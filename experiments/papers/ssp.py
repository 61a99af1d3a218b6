"""Search Self-play: Pushing the Frontier of Agent Capability without Supervision, arXiv:2510.18821."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import chains, lookup


def _arm(name: str, frozen: tuple[str, ...]) -> Arm:
    settings = {
        "steps": 30,
        "rollout.prompts": 16,
        "rollout.group_size": 4,
        "recipe.roles.frozen": frozen,
        "recipe.losses.kl.coef": 0.0,
        "recipe.collect.proposing": chains.ASK + " {answer}",
        "recipe.collect.pattern": f"{lookup.QUESTION}.*",
        "recipe.collect.searches": 1,
        "recipe.collect.check": chains.has_that_answer,
    }
    return Arm(name, chains.config("ssp", settings), {"init_from": chains.START})


CLAIM = Claim(
    paper="SSP",
    statement=(
        "A solver learns more from a proposer that is rewarded for the solver's failures than from a frozen proposer."
    ),
    task=(
        "Questions about a table of facts, which both roles can search. The starting model mostly proposes one-hop "
        "questions."
    ),
    arms=[_arm("SSP", ()), _arm("frozen proposer", ("proposer",))],
    figure="Fraction of held-out questions of three hops that are answered correctly",
    metric="eval/pass@1",
    rule=Beats(0.05),
    methods=["ssp"],
    shows=["train/roles/proposer/searches", "train/roles/proposer/sound"],
    note=(
        "The model writes the questions. A script checks that each question has the intended answer, so the paper's "
        "check, which reads the proposer's search results among distractors, is not tested. A proposed question that "
        "is in the held-out set is dropped. The proposer does move to longer questions."
    ),
)
