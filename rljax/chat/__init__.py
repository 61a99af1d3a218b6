"""Conversations to tokens under a model's own chat template, and sampled replies back to messages.

SFT, episodes, judges, rewards and the endpoint all go through this package. docs/chat.md says what it does.
"""

from rljax.chat.calls import Call
from rljax.chat.replies import Reply, read_text
from rljax.chat.template import Template

__all__ = ["Call", "Reply", "Template", "read_text"]
