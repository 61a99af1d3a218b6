"""Prints what one expert layer of Qwen3-30B-A3B needs beside its weights, to decode 128 rows. It needs no card.

XLA's GPU compiler gives the figures, so install the extra `plan`.
"""

import jax
from absl import app

from rljax import cards, mesh
from rljax.models import Decoder, scratch, weights

SHAPE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 1,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
ROWS = 128


def experts(model: Decoder, x: jax.Array) -> jax.Array:
    layer = jax.tree.map(lambda leaf: leaf[0], model.blocks[0].experts)
    return layer(x, x, jax.nn.silu)


def main(_: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    model = Decoder(scratch.describe_scratch("", SHAPE)[0], "bfloat16")
    for card in ("T4", "L4", "A100", "H100"):
        devices = mesh.make(devices=cards.absent(card))
        abstract = weights.filled(model, weights.layout(model, devices, frozen=True))
        x = jax.ShapeDtypeStruct((ROWS, 1, model.architecture.width), model.dtype)
        with jax.set_mesh(devices):
            memory = jax.jit(experts).lower(abstract, x).compile().memory_analysis()
        assert memory
        needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
        print(f"{card}: {needed / 1e9:.3f} GB beside {memory.argument_size_in_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    app.run(main)
