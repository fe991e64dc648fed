"""The parts of the site that need no Sphinx: recordings, the reference and the check of links. CI builds the whole."""

import inspect

import pytest

import minigrad
import models
import optim
from tutorials import recording
from website import reference
from website.folding import Plotting
from website.formulas import typeset
from website.links import broken_links

SCRIPT = """\
# %% [markdown]
# # Title

# %%
x = 2
print(__name__, x)

# %%
open("a.svg", "w").write("<svg/>")
"""


def test_a_recording_holds_each_cells_results_until_the_script_changes(tmp_path):
    script, shelf = tmp_path / "script.py", tmp_path / "shelf"
    script.write_text(SCRIPT)
    assert recording.find(script, shelf) is None
    run = recording.record(script, shelf)
    results = [(cell.is_prose, cell.printed, cell.figures) for cell in run.cells]
    assert results == [(True, "", []), (False, "__main__ 2\n", []), (False, "", ["a.svg"])]
    assert recording.find(script, shelf) == run

    script.write_text(SCRIPT + "assert x == 3\n")
    assert recording.find(script, shelf) is None
    with pytest.raises(RuntimeError, match="line 10"):
        recording.record(script, shelf)
    assert recording.find(script, shelf) is None


def test_the_reference_has_every_public_name():
    pages = {path.stem: text for path, text in reference.pages()}
    modules = [minigrad, optim, models]
    for module in modules:  # the list grows by their public modules
        page = pages[module.__name__ if module.__name__ in pages else f"minigrad.{module.__name__.split('.')[-1]}"]
        for name in reference.public_names(module):
            if inspect.ismodule(value := getattr(module, name)):
                modules.append(value)
            else:
                assert f"}} {name}" in page
                assert not callable(value) or inspect.getdoc(value), f"{module.__name__}.{name} has no docstring"


def test_plotting_code_is_told_from_the_rest():
    source = """\
fig, axes = plt.subplots(2)
for ax, n in zip(axes, sizes):
    gap = run(n)
    (line,) = ax.plot(gap)
    line.set_color("red")
    assert gap < 1
for ax in axes.flat:
    ax.legend()
line = fit()
line.predict()"""
    kept = "for ax, n in zip(axes, sizes):\n    gap = run(n)\n    assert gap < 1\nline = fit()\nline.predict()"
    assert Plotting().removed_from(source) == kept


@pytest.mark.parametrize(
    ("sentence", "html"),
    [
        ("It is a step of 1, as Fadili says <here>.", "It is a step of 1, as Fadili says &lt;here&gt;."),
        ("so xₖ₊₁ < 2 holds", "so [<i>x</i><sub><i>k</i>+1</sub> &lt; 2] holds"),
        ("as k^(1/(p − 2)) does", "as [<i>k</i><sup>1/(<i>p</i> − 2)</sup>] does"),
        ("an L_max-smooth row", "an [<i>L</i><sub>max</sub>]-smooth row"),
    ],
)
def test_formulas_in_a_sentence_are_typeset(sentence, html):
    assert typeset(sentence).replace('<span class="inline">', "[").replace("</span>", "]") == html


def test_a_docstring_keeps_its_stars_and_examples():
    text = reference.markdown("From x* to y*, by `a * b`.\n\n>>> 2 * 3\n6")
    assert "From x\\* to y\\*, by `a * b`." in text and "```pycon\n>>> 2 * 3\n6\n```" in text


@pytest.mark.parametrize(
    ("html", "fault"),
    [
        ('<a href="b.html#top"></a><a href="https://example.org"></a><a href="#"></a>', None),
        ('<a href="c.html"></a>', "no file"),
        ('<img src="c.png">', "no file"),
        ('<a href="b.html#end"></a>', "no anchor"),
        ('<script src="//example.org/math.js"></script>', "network"),
    ],
)
def test_a_broken_link_is_found(html, fault, tmp_path):
    (tmp_path / "a.html").write_text(html)
    (tmp_path / "b.html").write_text('<h1 id="top"></h1>')
    assert [fault in problem for problem in broken_links(tmp_path)] == ([True] if fault else [])
