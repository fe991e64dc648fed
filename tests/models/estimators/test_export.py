"""An exported estimator gives `predict` and `predict_proba` from raw columns."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import models
from models import kernels

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) * [1, 10, 0.1] + [0, 50, 1]
Y = X @ [1, 0.1, 5] - 10 + RNG.normal(size=60)
WORDS = np.array(["low", "mid", "hög"])[np.digitize(Y, [-1, 1])]
CASES = {
    "linear": (models.LinearRegression(), Y),
    "several targets": (models.LinearRegression(l1=0.1), np.column_stack([Y, -Y])),
    "words": (models.LogisticRegression(), WORDS),
    "booleans": (models.LogisticRegression(), Y > 0),
    "poisson": (models.GLM("poisson"), np.round(np.exp(Y / 3))),
    "classifier": (models.MLPClassifier(4, epochs=3, random_state=0), np.where(Y > 0, 7, -2)),
    "regressor": (models.MLPRegressor(4, epochs=3, random_state=0), Y),
    "kernel": (models.KernelRegressor(kernels.Matern(5.0), l2=0.01), Y),
    "features": (models.KernelRegressor(kernels.Gaussian(5.0), l2=0.01, solver="features", random_state=0), Y),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_gives_the_predictions(name, dtype, tmp_path):
    estimator, y = CASES[name]
    estimator.fit(X.astype(dtype), y).to_onnx(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    rows = X.astype(np.float32 if session.get_inputs()[0].type == "tensor(float)" else np.float64)
    assert dtype == np.float32 or rows.dtype == np.float64
    for output, found in zip(session.get_outputs(), session.run(None, {"X": rows})):
        expected = getattr(estimator, output.name)(rows)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, atol=1e-4 if dtype == np.float32 else 1e-11)
        else:
            assert found.tolist() == expected.tolist()


def test_an_estimator_must_be_fitted_first():
    with pytest.raises(NotFittedError):
        models.LinearRegression().to_onnx()
