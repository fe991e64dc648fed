"""The explorer: a scene as one HTML file, which needs no network.

`pages` lays out each box with Graphviz, `facts` has what there is to say of each node and each step of the two
passes, and `explorer.js` draws them.
"""

from __future__ import annotations

import html
import json
from dataclasses import dataclass
from importlib.resources import files

from minigrad.drawing.explorer.facts import Facts
from minigrad.drawing.explorer.pages import pages_of
from minigrad.drawing.scene import Scene

MAX_NODES = 20_000


@dataclass(repr=False)
class Explorer:
    """A whole page, in `html`. In a notebook each has a frame of its own, so several can share one."""

    html: str
    height: int

    def _repr_html_(self) -> str:
        style = f"width: 100%; height: {self.height}px; border: 1px solid #d0d5db; border-radius: 6px"
        return f'<iframe title="A computation graph" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def explorer(scene: Scene, height: int) -> Explorer:
    links = scene.walk()
    if len(links) > MAX_NODES:
        raise ValueError(
            f"the graph has {len(links):,} nodes, and the explorer takes at most {MAX_NODES:,}; "
            "write a long loop with mg.scan, or draw a part"
        )
    facts = Facts(scene, links)
    nodes, steps = facts.nodes(), facts.steps()
    data = {"pages": pages_of(scene, links, facts, nodes), "nodes": nodes, **steps}
    # Without a "<", no text of the user's can end the script.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    read = lambda name: files(__name__).joinpath(name).read_text("utf-8")
    page = (
        read("explorer.html").replace("/* style */", read("explorer.css")).replace("/* script */", read("explorer.js"))
    )
    return Explorer(page.replace("/* data */", text), int(height))
