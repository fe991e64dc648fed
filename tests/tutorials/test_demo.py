"""The demo learns the digits on compiled kernels, and leaves its pictures in out/."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

from tutorials.grading import ROOT


def test_the_demo(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT.parent), "MPLBACKEND": "Agg"}
    command = [sys.executable, "-m", "tutorials.demo"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", run.stdout)[1]) >= 96
    assert re.search(r"backend: +numba", run.stdout)

    labels = "".join(ElementTree.parse(tmp_path / "out" / "graph.svg").getroot().itertext())
    assert "(64, 64)" in labels and "(64, 10)" in labels
    for name in ("graph.png", "loss.png"):
        assert (tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG")
