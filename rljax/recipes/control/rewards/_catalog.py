"""The names of this family's methods and wrappers, with the methods' general settings."""

from rljax.recipes.control._general import ControlMethod, ControlWrapper
from rljax.recipes.control.rewards import GAIL, HERON, RND, Preferences

METHODS: dict[str, ControlMethod] = {}
WRAPPERS = {
    "rnd": ControlWrapper(RND, "Exploration by Random Network Distillation, arXiv:1810.12894"),
    "gail": ControlWrapper(GAIL, "Generative Adversarial Imitation Learning, arXiv:1606.03476"),
    "preferences": ControlWrapper(Preferences, "Deep RL from Human Preferences, arXiv:1706.03741"),
    "heron": ControlWrapper(HERON, "Deep RL from Hierarchical Weak Preference Feedback, arXiv:2309.02632"),
}
