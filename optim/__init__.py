"""Deterministic and stochastic optimization, with every derivative from minigrad.

Describe a problem, pick a method or leave that open, and call `minimize`.
"""

from minigrad.extend import publish as _publish
from optim import losses, schedules, theory
from optim.data.sources import Source
from optim.inference.intervals import confidence_interval
from optim.inference.summary import summary
from optim.inference.table import Summary
from optim.linear.methods import CoordinateDescent, ProximalNewton
from optim.linear.path import penalty_path
from optim.linear.problem import LinearSum
from optim.methods.first_order.adaptive import AdaGrad, Adam, Lion, RMSProp, ScheduleFree
from optim.methods.first_order.base import Rule
from optim.methods.first_order.descent import GD, SGD, AcceleratedSGD, Nesterov
from optim.methods.first_order.groups import Groups
from optim.methods.first_order.matrices import SOAP, Muon
from optim.methods.first_order.variance_reduction import SAG, SAGA, SVRG
from optim.methods.first_order.wrappers import Averaged, AveragedAccelerated, Clipped, LocalSGD, Richardson
from optim.methods.search.backtracking import Backtracking
from optim.methods.search.levenberg_marquardt import LevenbergMarquardt
from optim.methods.search.newton import Newton
from optim.methods.search.quasi_newton import BFGS, LBFGS
from optim.minimize import find_root, minimize
from optim.optimizer import Optimizer
from optim.penalties import L1, L2, Ball, Box, ElasticNet, L1Ball, Penalty, Simplex
from optim.pictures import plot_landscape
from optim.problems.base import Problem
from optim.problems.least_squares import LeastSquares
from optim.problems.noisy import Noisy
from optim.problems.stream import Stream
from optim.problems.sums import FiniteSum
from optim.result import ConvergenceWarning, Result
from optim.solve import Solution, argmin, solve
from optim.theory.comparison import compare

__all__ = [
    "BFGS",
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
    "Lion",
    "Muon",
    "SOAP",
    "ScheduleFree",
    "Averaged",
    "AveragedAccelerated",
    "Backtracking",
    "Ball",
    "L1Ball",
    "Penalty",
    "Simplex",
    "Box",
    "Clipped",
    "ConvergenceWarning",
    "CoordinateDescent",
    "ElasticNet",
    "FiniteSum",
    "Groups",
    "LeastSquares",
    "LevenbergMarquardt",
    "LinearSum",
    "LocalSGD",
    "Nesterov",
    "Newton",
    "Noisy",
    "Optimizer",
    "Problem",
    "ProximalNewton",
    "RMSProp",
    "Result",
    "Richardson",
    "Rule",
    "Source",
    "Stream",
    "Summary",
    "Solution",
    "argmin",
    "plot_landscape",
    "solve",
    "compare",
    "confidence_interval",
    "find_root",
    "losses",
    "minimize",
    "penalty_path",
    "schedules",
    "summary",
    "theory",
]

_publish(__name__, [(name, globals()[name]) for name in __all__])
