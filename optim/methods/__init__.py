"""The methods: first-order ones, whose step is tensor code, and those that Python drives through a line search."""

# ruff: noqa: F401 (the rest of optim imports them from here)
from optim.methods.first_order.adaptive import AdaGrad, Adam, Lion, RMSProp, ScheduleFree
from optim.methods.first_order.base import Method, Rule
from optim.methods.first_order.descent import GD, SGD, AcceleratedSGD, Nesterov
from optim.methods.first_order.groups import Groups
from optim.methods.first_order.matrices import SOAP, Muon
from optim.methods.first_order.variance_reduction import SAG, SAGA, SVRG
from optim.methods.first_order.wrappers import Averaged, AveragedAccelerated, Clipped, LocalSGD, Richardson, local_steps
from optim.methods.search.backtracking import Backtracking
from optim.methods.search.base import SearchMethod
from optim.methods.search.levenberg_marquardt import LevenbergMarquardt
from optim.methods.search.newton import Newton
from optim.methods.search.quasi_newton import BFGS, LBFGS
