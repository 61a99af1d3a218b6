"""Methods whose loss compares a group's responses directly, with no advantages.

Where they take four updates a batch, that is our own choice.
"""

from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.learners import term
from rljax.recipes._online import online


def pacs() -> ConfigDict:
    """PACS: classifies responses as right or wrong by how much more their log-probability has risen than the others'.

    The rise is from the policy before the batch, as in the authors' code.
    """
    return online(derive={}, losses=dict(policy=term(losses.pacs, weights=losses.sequence_mean)), minibatches=4)


def drpo() -> ConfigDict:
    """DRPO: raises right responses, the short ones most, and lowers the likeliest wrong ones, under a KL constraint."""
    return online(
        derive={},
        before_update=dict(excess_kl=losses.drpo_excess_kl),
        losses=dict(
            policy=term(losses.drpo, weights=losses.prompt_mean),
            kl=term(losses.drpo_kl_hinge, coef=1000.0, weights=losses.token_mean),
        ),
        minibatches=4,
    )


def p3o() -> ConfigDict:
    """P3O: a policy gradient on the difference of two responses' rewards, clipped jointly (the paper's V2).

    It follows the paper's description only. The clip, `beta` and the mean over all of a group's pairs are our own.
    """
    return online(
        derive=dict(rewards=advantages.sequence_kl_penalty),
        losses=dict(policy=term(losses.p3o, weights=losses.prompt_mean)),
        minibatches=4,
    )


def copg() -> ConfigDict:
    """CoPG: fits the difference of two responses' log-ratios to that of their rewards, over all of a group's pairs.

    It follows the paper's description only; `beta` is our own choice.
    """
    return online(derive={}, losses=dict(policy=term(losses.copg, weights=losses.prompt_mean)))
