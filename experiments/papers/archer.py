"""ArCHer: Training Language Model Agents via Hierarchical Multi-Turn RL, arXiv:2402.19446."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

FEW_EPISODES = {"steps": 10}
CRITIC = {
    "recipe.critic_model.steps": 12,
    "recipe.critic_model.actor_steps": 4,  # as many updates a batch as PPO makes
    "recipe.critic_model.batch": 64,
    "recipe.critic_model.warmup": 4,
    "recipe.critic_model.polyak": 0.3,
    "recipe.critic_model.gamma": 0.9,
}

CLAIM = Claim(
    paper="ArCHer",
    statement="A turn-level critic that learns from a replay buffer needs far fewer episodes than PPO.",
    task=f"{rooms.TASK} Each arm plays only 320 episodes.",
    arms=[
        rooms.arm("ArCHer", "archer", FEW_EPISODES | CRITIC),
        rooms.arm("PPO", "ppo", FEW_EPISODES | rooms.DISCOUNTED),
    ],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.1),
    methods=["archer"],
    note=(
        "The budget counts played episodes, but not the responses that ArCHer samples in replayed states. A response "
        "is one token. The paper's factor of 100 in sample efficiency is not measured."
    ),
)
