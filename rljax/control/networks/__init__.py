"""The networks of control agents, each made of an input layer, a torso and a head, and their distributions."""

from rljax.control.networks._distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Hybrid,
    MultiCategorical,
    over_actions,
)
from rljax.control.networks._inputs import InputLayer
from rljax.control.networks._layers import ACTIVATIONS, MLP, LinearHead, dense
from rljax.control.networks._network import ActorCritic, Ensemble, Network, Policy, Scalar

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "ActorCritic",
    "Categorical",
    "Distribution",
    "Ensemble",
    "Gaussian",
    "Hybrid",
    "InputLayer",
    "LinearHead",
    "MultiCategorical",
    "Network",
    "Policy",
    "Scalar",
    "dense",
    "over_actions",
]
