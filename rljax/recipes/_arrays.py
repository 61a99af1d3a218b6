"""The masked mean, under the name by which control's recipes import it."""

from rljax.advantages import masked_mean as mean_where

__all__ = ["mean_where"]
