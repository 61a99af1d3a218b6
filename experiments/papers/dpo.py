"""Direct Preference Optimization: Your Language Model is Secretly a Reward Model, arXiv:2305.18290."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import traits

# As many updates on the pairs as PPO's reward model has. With a lower beta, so many would spoil the replies' form.
_DPO = traits.config("dpo", {"steps": 400, "optimizer.learning_rate": 1e-3, "recipe.losses.policy.beta": 0.5})

CLAIM = Claim(
    paper="DPO",
    statement="One loss on pairs aligns a model as well as PPO on a reward model does, with no sampling.",
    task="`traits`: DPO and PPO's reward model each take 400 steps on the same 1,024 pairs.",
    arms=[traits.arm("DPO", _DPO), traits.PPO],
    figure=traits.REWARD,
    rule=Matches(0.03, learns=0.55),
    methods=["dpo"],
    versions=3,
    shows=["start/score"],
    note=(
        "A script ranks the pairs, in place of people. DPO comes close to PPO on two seeds, and falls below its "
        "starting model on the third."
    ),
)
