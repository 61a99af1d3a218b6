"""Reading the text of a completion, whichever form it has, and the plainest rewards."""

from collections.abc import Sequence

from rljax.chat import read_text
from rljax.chat.messages import with_tagged_calls
from rljax.chat.replies import ReplyText
from rljax.data.values import Text


def reply_text(completion: Text | None) -> str:
    """Returns the text of a plain completion, or of the last assistant message of a chat completion."""
    if isinstance(completion, str):
        return completion
    replies = [message for message in completion or () if message.get("role") == "assistant"]
    if not replies:
        return ""
    content = replies[-1].get("content")
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if part.get("text"))


def answer_text(completion: Text | None) -> str:
    """As `reply_text`, without the reasoning. It is empty for a reply that never left its reasoning."""
    answer = read_text(reply_text(completion)).answer
    if isinstance(completion, str) or not completion or completion[-1].get("role") != "assistant":
        return answer
    last = completion[-1]
    if isinstance(last.get("content"), ReplyText):  # a sampled reply already has its tool calls in its text
        return answer
    return with_tagged_calls({**last, "content": answer})


def episode_return(turn_rewards: Sequence[Sequence[float] | None], **_: object) -> list[float | None]:
    """The sum of the rewards that the environment gave in an episode."""
    return [None if rewards is None else sum(rewards) for rewards in turn_rewards]


def lower_case(completions: Sequence[Text], **_: object) -> list[float]:
    """A tenth for each small letter: a reward that a random model can earn, so that gradients flow in a smoke run."""
    return [0.1 * sum(map(str.islower, reply_text(completion))) for completion in completions]
