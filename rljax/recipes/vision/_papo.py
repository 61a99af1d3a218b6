"""PAPO, which rewards a policy for replies that it would not give with most of the image blacked out."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
from ml_collections import ConfigDict

from rljax import images, losses
from rljax.errors import UsageError, require
from rljax.learners import Rollout, Task, term
from rljax.marks import adds
from rljax.recipes._online import grpo_with, policy_terms
from rljax.types import Rollouts


def papo() -> ConfigDict:
    """PAPO: GRPO that also maximises the KL between the policy with the image and with most of it blacked out.

    The coefficients are those of the authors' scripts for GRPO: 0.02 for that KL, and 0.01 for the KL to the reference.
    Without the second they use 0.01, with 0.03 for `recipe.losses.sampled_entropy`, which is a penalty on minus the
    sampled token's log-probability. Watch `loss/perception`: a policy can lower it by writing nonsense.

    As by the authors' default, the masked image is read once, before the update, with no gradient. Their second
    entropy penalty, on the masked image, then has no effect, so it is left out. The clip and the mean are GRPO's, where
    their code has an upper clip of 0.3 and a mean over tokens. They also train the encoder, as `model.encoder` can.
    """
    terms = policy_terms(losses.ppo_clip, losses.sequence_mean, kl=0.01)
    terms["perception"] = term(losses.perception_bonus, coef=0.02, weights=losses.sequence_mean, rowwise=True)
    terms["sampled_entropy"] = term(
        losses.negative_log_likelihood, coef=0.0, weights=losses.sequence_mean, rowwise=True
    )
    return grpo_with(collect=with_masked_images, losses=terms)


@adds(blinded_logprobs=3)
def with_masked_images(
    rollout: Rollout, tasks: Sequence[Task], rng: np.random.Generator, *, share: float = 0.6, patch: int = 0
) -> Rollouts:
    """Samples groups, and adds `blinded_logprobs` [P, G, T] of the same tokens after masked copies of the images.

    Each square of `patch` pixels is blacked out with the chance `share`, before the image is resized. By default the
    squares are as large as the encoder's patches. A group has one mask for each image, those of its observations too.
    """
    vision = rollout.model.architecture.vision
    if vision is None:
        raise UsageError("PAPO needs a vision-language model, and this model has no image encoder.")
    require(0 < share <= 1, f"recipe.collect.share must be above 0 and at most 1, not {share}.")
    patch = patch or vision.patch
    require(patch > 0, f"recipe.collect.patch must be a number of pixels, or 0 for the model's own, not {patch}.")
    batch = rollout(tasks)
    prompts = batch.prompt_tokens.copy()
    responses = batch.tokens.copy()
    for prompt, group in zip(prompts, responses, strict=True):
        masked: dict[images.Image, images.Image] = {}
        for tokens in (prompt, *group):
            for image, places in images.in_tokens(tokens):
                if image not in masked:
                    tag = images.as_text(blacked_out(image.open(), patch, share, rng), lasting=False)
                    (masked[image],) = images.in_text(tag)
                tokens[places] = images.token_ids(masked[image], len(places))
        rollout.counts["images/masked"] += len(masked)
    return batch.adding(blinded_logprobs=rollout.logprobs(batch.replace(prompt_tokens=prompts, tokens=responses)))


def blacked_out(picture: PIL.Image.Image, patch: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """The pixels [H, W, 3] of an RGB image, with each square of `patch` pixels made black with the chance `share`."""
    rows = np.arange(picture.height) // patch
    columns = np.arange(picture.width) // patch
    is_black = rng.random((rows[-1] + 1, columns[-1] + 1)) < share
    pixels = np.array(picture)
    pixels[is_black[np.ix_(rows, columns)]] = 0
    return pixels
