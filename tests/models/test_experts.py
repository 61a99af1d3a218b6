import jax
import pytest

from rljax import models
from rljax.models import scratch


def flops(count, chosen):
    """Of one layer, for 512 tokens, with experts so wide that little else counts."""
    sizes = dict(num_experts=count, num_experts_per_tok=chosen, moe_intermediate_size=2048, num_hidden_layers=1)
    architecture, _ = scratch.describe_scratch("abc", dict(model_type="qwen3_moe", hidden_size=32, **sizes))
    model = models.Decoder(architecture, "float32")  # counting needs only the weights' shapes
    return jax.jit(lambda m, x: m(x)).lower(model, jax.numpy.zeros((32, 16), int)).cost_analysis()["flops"]


@pytest.mark.parametrize(("count", "chosen"), [(8, 2), (64, 2), (64, 8)])
def test_a_token_pays_for_at_most_twice_its_own_experts(count, chosen):
    least = 512 * chosen * 3 * 2 * 32 * 2048
    assert least <= flops(count, chosen) <= 2.1 * least
