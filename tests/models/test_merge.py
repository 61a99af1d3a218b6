import numpy as np
import pytest
from helpers import shaken, tiny

import rljax
from rljax.cli import main
from rljax.models.weights import filled, weights_of


def flat(model):
    return np.concatenate([np.ravel(x) for x in weights_of(model).values()])


def sparsely_changed(base, share, seed):
    rng, old, new = np.random.default_rng(seed), *map(weights_of, (base, shaken(base, seed)))
    return filled(base, {n: np.where(rng.random(x.shape) < share, new[n], x) for n, x in old.items()})


def test_averaging_and_ram_against_a_loop():
    base = tiny()[0]
    trained = [sparsely_changed(base, share, seed) for seed, share in enumerate((0.02, 0.1, 0.7), 1)]
    changes = np.stack([flat(model) - flat(base) for model in trained])
    np.testing.assert_allclose(flat(rljax.models.merge(base, trained)), flat(base) + changes.mean(0), atol=1e-6)
    active = np.abs(changes) > 1e-5
    scales = [
        1 + 0.2 * min(1, (own & (active.sum(0) > 1)).sum() / (own & (active.sum(0) == 1)).sum()) for own in active
    ]
    assert scales[0] == 1.2 and scales[2] < 1.05
    expected = [
        0 if not on.any() else scales[on.argmax()] * change[on][0] if on.sum() == 1 else change[on].mean()
        for change, on in zip(changes.T[::50], active.T[::50], strict=True)
    ]
    np.testing.assert_allclose(
        (flat(rljax.models.merge(base, trained, method="ram")) - flat(base))[::50], expected, atol=1e-6
    )


def test_an_adapter_counts_as_the_change_that_it_makes():
    base, tokens = rljax.models.from_scratch("abc")[0], np.array([[1, 2, 3]])
    adapted = rljax.models.from_scratch("abc", lora_rank=2)[0]
    weights = weights_of(shaken(adapted)) | weights_of(base)
    adapted = filled(adapted, weights)
    np.testing.assert_allclose(rljax.models.merge(base, [adapted])(tokens), adapted(tokens), atol=1e-4)


def test_the_command_writes_a_model_and_refuses_strangers(tmp_path):
    base, tokenizer = tiny()
    for name, parts in dict(base=tiny(), a=(shaken(base, 1), tokenizer), wide=tiny(intermediate_size=32)).items():
        rljax.models.export(*parts, tmp_path / name)
    flags = ["merge", f"--base={tmp_path / 'base'}", f"--output={tmp_path / 'out'}", str(tmp_path / "a")]
    with pytest.raises(SystemExit, match="Trained model 2"):
        main([*flags, str(tmp_path / "wide")])
    main([*flags, str(tmp_path / "base")])
    expected = (flat(base) + flat(shaken(base, 1))) / 2
    np.testing.assert_allclose(flat(rljax.models.load(tmp_path / "out")[0]), expected, atol=1e-6)
