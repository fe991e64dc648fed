"""Runs on a real cluster of two worker processes."""

import os
import signal

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.datasets import load_digits

import models
import optim
from optim import FiniteSum, LinearSum, LocalSGD, losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(6000, 40))
Y = (X @ rng.normal(size=40) / 4 + rng.logistic(size=6000) > 0).astype(int)
W0 = np.zeros(40)
UNEVEN = ((2500, 1, 499, 2000, 1000), 40)


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster, Client(cluster) as client:
        yield client


def logistic(X):
    return LinearSum(losses.logistic, X, Y, penalty=optim.L2(1e-3))


def test_lbfgs_on_uneven_chunks_gives_the_answer_of_one_process(client):
    ours, plain = (minimize(logistic(data), W0, optim.LBFGS(), tol=1e-10) for data in (da.from_array(X, UNEVEN), X))
    assert (ours.status, ours.backend) == ("converged", "numba")
    np.testing.assert_allclose(ours.x, plain.x, rtol=0, atol=1e-8)


def test_local_sgd_trains_a_network_on_digits(client):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    (train, test), images = np.split(order, [1400]), (images / 16).astype(np.float32)
    rows = da.from_array(images[train], ((500, 200, 400, 300), 64))
    problem = FiniteSum(lambda model, X, y: losses.cross_entropy(model(X), y), rows, labels[train])
    result = minimize(problem, models.MLP([64, 64, 10], seed=0), LocalSGD(optim.Adam(1e-2), 20), steps=25)
    assert result.backend == "numba"
    assert np.mean(result.x.predict(images[test]).argmax(axis=1) == labels[test]) >= 0.96


def test_estimator_fits_and_predicts_without_a_row_in_the_client(client):
    here = os.getpid()

    def elsewhere(block):
        assert os.getpid() != here
        return block

    rows, labels = da.from_array(X, UNEVEN).map_blocks(elsewhere, meta=X[:0]), np.array(["no", "yes"])[Y]
    ours, plain = (models.LogisticRegression().fit(*data) for data in ((rows, da.from_array(labels, 700)), (X, labels)))
    np.testing.assert_allclose(ours.coef_, plain.coef_, rtol=0, atol=1e-8)
    np.testing.assert_array_equal(ours.predict(rows).compute(), plain.predict(X))


@pytest.mark.parametrize("method", [optim.GD(0.1), LocalSGD(optim.SGD(0.01), 10)], ids=repr)
def test_rounds_neither_load_rows_nor_trace_again(client, method, tmp_path):
    def loss(w, X, y):
        with open(tmp_path / "traces", "a") as log:
            log.write(".")
        return losses.logistic(X @ w, y)

    def note(result):
        traces[result.steps] = len((tmp_path / "traces").read_text())

    def counted(block):
        with open(tmp_path / "reads", "a") as log:
            log.write(".")
        return block

    traces = {}
    problem = FiniteSum(loss, da.from_array(X, (1500, 40)).map_blocks(counted, meta=X[:0]), Y)
    minimize(problem, W0, method, steps=20, tol=0, jit=True, record=21, callback=note)
    assert traces[20] - traces[2] <= 2  # a worker may get its first chunk late
    assert len((tmp_path / "reads").read_text()) == 4


def test_workers_see_what_a_callback_changes(client):
    shift = [0.0]

    def callback(result):
        shift[0] = 5.0 * (result.steps >= 2)

    problem = FiniteSum(lambda m, y: (m - y - shift[0]) ** 2 / 2, da.ones(8, chunks=4))
    assert minimize(problem, 0.0, optim.GD(1.0), steps=3, tol=0, jit=True, record=4, callback=callback).x == 6


@pytest.mark.parametrize("method", [optim.LBFGS(), LocalSGD(optim.Adam(0.01), 10)], ids=repr)
def test_a_killed_worker_changes_nothing(client, method, tmp_path):
    armed = tmp_path / "armed"

    def loss(w, X, y):
        try:
            armed.rename(tmp_path / "fired")
        except FileNotFoundError:
            return losses.logistic(X @ w, y)
        os.kill(os.getpid(), signal.SIGKILL)  # in the middle of a task, and with chunks in its memory

    def arm(result):
        if result.steps == 2:
            armed.touch()

    client.wait_for_workers(2, timeout=60)
    before = set(client.run(os.getpid).values())
    problem = FiniteSum(loss, da.from_array(X, UNEVEN), Y)
    run = lambda **more: minimize(problem, W0, method, steps=5, tol=0, record=6, jit=False, **more)
    calm, troubled = run(), run(callback=arm)
    client.wait_for_workers(2, timeout=60)
    assert len(before - set(client.run(os.getpid).values())) == 1
    np.testing.assert_array_equal(troubled.x, calm.x)
    np.testing.assert_array_equal(troubled.history["value"], calm.history["value"])
