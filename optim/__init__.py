"""Deterministic and stochastic optimization, with every derivative from minigrad.

Describe a problem, pick a method or leave that open, and call `minimize`.
"""

from optim import losses, schedules, theory
from optim.comparison import compare
from optim.driver import find_root, minimize
from optim.intervals import confidence_interval
from optim.methods.adaptive import AdaGrad, Adam, RMSProp
from optim.methods.base import Rule
from optim.methods.descent import GD, SGD, AcceleratedSGD, Nesterov
from optim.methods.newton import Newton
from optim.methods.proximal_newton import ProximalNewton
from optim.methods.quasi_newton import LBFGS
from optim.methods.variance_reduction import SAG, SAGA, SVRG
from optim.methods.wrappers import Averaged, AveragedAccelerated, Clipped, LocalSGD, Richardson
from optim.optimizer import Optimizer
from optim.penalties import L1, L2, Ball, Box, ElasticNet
from optim.problems import FiniteSum, LinearSum, Noisy, Stream
from optim.result import ConvergenceWarning, Result

__all__ = [
    "GD",
    "L1",
    "L2",
    "LBFGS",
    "SAG",
    "SAGA",
    "SGD",
    "SVRG",
    "AcceleratedSGD",
    "AdaGrad",
    "Adam",
    "Averaged",
    "AveragedAccelerated",
    "Ball",
    "Box",
    "Clipped",
    "ConvergenceWarning",
    "ElasticNet",
    "FiniteSum",
    "LinearSum",
    "LocalSGD",
    "Nesterov",
    "Newton",
    "Noisy",
    "Optimizer",
    "ProximalNewton",
    "RMSProp",
    "Result",
    "Richardson",
    "Rule",
    "Stream",
    "compare",
    "confidence_interval",
    "find_root",
    "losses",
    "minimize",
    "schedules",
    "theory",
]
