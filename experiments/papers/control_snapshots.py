"""Snapshot Reinforcement Learning: Leveraging Prior Trajectories for Efficiency, arXiv:2403.00673."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, demonstrated
from rljax.recipes.control.demonstrations import Snapshots

SETTINGS = {
    **demonstrated.PLAYING,
    **control.agent(data_share=0.0),
    "recipe.wrappers.snapshots.until": 2000,
    "recipe.wrappers.snapshots.cutoff": 6,
}
S3RL = demonstrated.config("sac", SETTINGS, wrappers={"snapshots": Snapshots})

CLAIM = Claim(
    paper="SnapshotRL (S3RL)",
    statement="If early episodes start from a teacher's states, an unchanged agent learns more from the same steps.",
    task=(
        f"{demonstrated.TASK}, in 4,000 steps. In the first half of the run, episodes start from the states of 20 "
        "episodes of a script."
    ),
    arms=[Arm("SAC with snapshots", S3RL, uses=demonstrated.FEW), demonstrated.SAC],
    figure=demonstrated.FIGURE,
    rule=Beats(2.0),
    note=(
        "A script stands in for the trained teacher. The agent never learns from the script's actions, and is "
        "evaluated from the maze's normal start. The paper's tasks have dense rewards, and its early phase is a tenth "
        "of the run."
    ),
)
