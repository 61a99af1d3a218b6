"""Reward functions, in TRL's convention: `f(prompts, completions, **columns) -> list[float | None]`.

Each argument is a list with an entry for each of N completions, and so is the result. docs/rewards.md has the rest.
"""

from rljax.errors import Unavailable
from rljax.rewards._format import regex_format, tag_format
from rljax.rewards._model_rewards import (
    dimension_reward,
    embedding_similarity,
    follow_up_likelihood,
    implicit_reward,
    pretrained,
    principle_reward,
    reward_model,
)
from rljax.rewards._reply_text import answer_text, episode_return, lower_case, reply_text
from rljax.rewards.boxes import box_reward, read_box
from rljax.rewards.code_execution import unit_tests
from rljax.rewards.instructions import follows_instructions
from rljax.rewards.judge_forms import Case, Form, list_form, pair_form, score_form, span_form, step_form
from rljax.rewards.judge_training import judge_rows, right_verdict
from rljax.rewards.judges import judge, pairwise_judge, principle_judge
from rljax.rewards.math_checker import math_answer, math_classes
from rljax.rewards.part_judges import span_judge, step_judge, turn_form, turn_judge
from rljax.rewards.parts import Parts, split_steps
from rljax.rewards.pictures import (
    class_probability,
    compressibility,
    frechet_closeness,
    siglip_likeness,
    vendi_diversity,
)
from rljax.rewards.prior_prompts import behaviour_shares, prior_format, prior_prompt
from rljax.rewards.puzzles import puzzle_answer
from rljax.rewards.sets import of_set
from rljax.rewards.tool_calls import graded_call
from rljax.rewards.voting import Judgement, ScriptedJudge, Voting, judge_cases
from rljax.rewards.weights import weighted
from rljax.rewards.written_judges import written_judge

__all__ = [
    "Case",
    "Form",
    "Judgement",
    "Parts",
    "ScriptedJudge",
    "Unavailable",
    "Voting",
    "answer_text",
    "behaviour_shares",
    "box_reward",
    "class_probability",
    "compressibility",
    "dimension_reward",
    "embedding_similarity",
    "episode_return",
    "follow_up_likelihood",
    "follows_instructions",
    "frechet_closeness",
    "graded_call",
    "implicit_reward",
    "judge",
    "judge_cases",
    "judge_rows",
    "list_form",
    "lower_case",
    "math_answer",
    "math_classes",
    "of_set",
    "pair_form",
    "pairwise_judge",
    "pretrained",
    "principle_judge",
    "principle_reward",
    "prior_format",
    "prior_prompt",
    "puzzle_answer",
    "read_box",
    "regex_format",
    "reply_text",
    "reward_model",
    "right_verdict",
    "score_form",
    "siglip_likeness",
    "span_form",
    "span_judge",
    "split_steps",
    "step_form",
    "step_judge",
    "tag_format",
    "turn_form",
    "turn_judge",
    "unit_tests",
    "vendi_diversity",
    "weighted",
    "written_judge",
]
