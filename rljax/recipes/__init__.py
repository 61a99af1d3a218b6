"""Named methods. Each is a few lines that name the functions it is made of: `METHODS["dapo"].recipe()`."""

from rljax.recipes import control
from rljax.recipes._catalog import METHODS
from rljax.recipes._games import game_config
from rljax.recipes._offline import dpo, offline, run_of, sft
from rljax.recipes._online import critic, grpo, online, ppo
from rljax.recipes.agents._recorded import cloned, recorded
from rljax.recipes.control_defaults import control_config
from rljax.recipes.process._process_models import trained_verifier, verifying
from rljax.recipes.reward_models._scorers import trained_reward_model
from rljax.recipes.text_defaults import text_config

__all__ = [
    "METHODS", "cloned", "control", "control_config", "critic", "dpo", "game_config", "grpo", "offline", "online",
    "ppo", "recorded", "run_of", "sft", "text_config", "trained_reward_model", "trained_verifier", "verifying",
]  # fmt: skip
