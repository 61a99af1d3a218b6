"""Lets learners that are equal in value share work: tracing their programs, and encoding a long list of prompts.

The compile cache spares a second learner only the compiler, and tracing takes as long again. A shared program is built
from copies that hold nothing but what it is looked up by, so one that comes to read anything else fails loudly.
Subprocesses share nothing, nor does a test that has the `monkeypatch` fixture, nor any under `pytest --no-reuse`.
"""

import collections
import copy
import dataclasses
import functools

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax.models import Decoder
from rljax.policies.decoder import Policy
from rljax.policies.network import Network
from rljax.training.gradient import Gradient
from rljax.training.objective import Objective, Stage, Term
from rljax.training.trainer import Updater

enabled = True
_MOST = 64  # results kept, the latest used
_kept = collections.OrderedDict()


def value(x):
    """Something hashable that is equal for two objects only if they behave alike."""
    if isinstance(x, Decoder):
        leaves, structure = jax.tree.flatten(x)
        return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    if isinstance(x, Network | Objective | Policy | Stage | Term):
        return type(x), value(vars(x))
    if isinstance(x, functools.partial):
        return value((x.func, x.args, x.keywords))
    if isinstance(x, dict | ConfigDict):
        return type(x), value(list(x.items()))
    if isinstance(x, list | tuple | set):
        return type(x), (frozenset if isinstance(x, set) else tuple)(map(value, x))
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    return (type(x), x) if x.__hash__ else object()


def _once(key, make):
    _kept[key] = _kept.pop(key) if key in _kept else make()
    if len(_kept) > _MOST:
        _kept.popitem(last=False)
    return _kept[key]


def _bare_network(network):
    bare = copy.copy(network)
    vars(bare).pop("_compiled", None)
    bare.policy = dataclasses.replace(network.policy, config=None, tokenizer=None)
    return bare


def _bare_objective(objective, *names):
    bare = object.__new__(Objective)
    vars(bare).update({name: copy.copy(getattr(objective, name)) for name in names})
    return bare


def _gradient(own):
    parts = _bare_network(own.network), _bare_objective(own.objective, "terms", "loss_needs", "samples")
    return _once(value(parts), lambda: Gradient(*parts, budget=None, minibatches=None))


def _derive(updater):
    bare = _bare_objective(updater.objective, "stages", "needs", "max_length", "reward_weights")
    return _once(value(bare), lambda: jax.jit(bare.derive))


def _replace(owner, name, shared):
    """Has an attribute of `owner`'s instances give `shared(instance)`, in place of what they assign to it."""

    def get(instance):
        return shared(instance) if enabled else vars(instance)[name]

    setattr(owner, name, property(get, lambda instance, own: vars(instance).update({name: own})))


def install():
    own_reader = Network._compiled

    def reader(network):
        if not enabled:
            return own_reader.__get__(network)
        bare = _bare_network(network)
        return _once(value(bare), lambda: own_reader.func(bare))

    Network._compiled = property(reader)
    _replace(Gradient, "of_micro_batch", lambda own: vars(_gradient(own))["of_micro_batch"])
    _replace(Gradient, "_weigh", lambda own: vars(_gradient(own))["_weigh"])
    _replace(Updater, "_derive", _derive)
