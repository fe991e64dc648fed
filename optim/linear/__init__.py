"""Linear models: the problem, its curvature, and the methods that make use of both.

problem.py       `LinearSum`
blocks.py        one block of rows, and the derivatives of its loss in the scores z = X @ w + b
passes.py        their means over all rows: the gradient, and the Hessian XᵀDX
newton.py        the outer loop: minimize a quadratic model, search along the line, renew the curvature
quasi_newton.py  the inner solver for a smooth objective
lasso.py         the inner solver for an L1 penalty, with `active_set.py` and `sweeps.py`
methods.py       `ProximalNewton` and `CoordinateDescent`, which are that loop
path.py          the same over many penalties
direct.py        the estimators' short way to the loop, on small tables
separation.py    whether a fit has no optimum
constants.py     bounds on the curvature, for first-order methods
"""
