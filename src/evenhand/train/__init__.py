"""Train deep ensembles, Bayesian networks and MC dropout. Needs the `train` extra."""

lazy from evenhand.train._api import Trained, predict, train

__all__ = ["Trained", "predict", "train"]
