"""Reward functions, in TRL's convention: `f(prompts, completions, **columns) -> list[float | None]`."""

from rljax.rewards._math import math_answer
from rljax.rewards._scorer import weighted
from rljax.rewards._text import lower_case, reply_text

__all__ = ["lower_case", "math_answer", "reply_text", "weighted"]
