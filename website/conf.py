"""Sphinx's settings. `build.py` gathers the pages."""

import html
import re

import ziamath
from docutils import nodes

from website.formulas import typeset

project = html_title = "minigrad"
extensions = ["myst_parser"]
myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_space = myst_dmath_allow_digits = False  # so that "$5 or $6" is no formula
myst_heading_anchors = 6
smartquotes = False
toc_object_entries_show_parents = "hide"
add_module_names = True
python_maximum_signature_line_length = 100
suppress_warnings = ["misc.highlighting_failure", "myst.header"]

html_theme = "furo"
html_show_copyright = html_copy_source = False
html_show_search_summary = False  # it would fetch each page, which a browser forbids under file://
html_math_renderer = "svg"
html_static_path = ["static"]
html_css_files = ["site.css"]

SIZE = 18  # of the formulas' letters, in pixels
ziamath.config.svg2 = False  # plain paths, since the ids of shared glyphs would clash within a page
ziamath.config.precision = 2


def write_formula(writer, node):
    """Draw a formula as SVG at build time, so that the reader needs neither scripts nor fonts."""
    latex, is_block = " ".join(node.astext().split()), isinstance(node, nodes.math_block)
    latex = re.sub(r"(\\math(?:bb|cal|bf|rm)) (\w)", r"\1{\2}", latex)  # ziamath heeds a font only with braces
    svg = ziamath.Latex(latex, size=SIZE, color="currentColor", inline=not is_block).svg()
    _, top, _, height = map(float, re.search(r'viewBox="([^"]*)"', svg)[1].split())
    tag, style = ("div", "") if is_block else ("span", f"vertical-align: {-(top + height):.1f}px")
    writer.body.append(
        f'<{tag} class="formula" role="img" aria-label="{html.escape(latex)}" style="{style}">{svg}</{tag}>'
    )
    raise nodes.SkipNode


def typeset_lesson(app, tree, name):
    """The lessons write short formulas as plain text, which reads well in an editor too."""
    if not name.startswith("tutorials/lessons/"):
        return
    for text in list(tree.findall(nodes.Text)):
        is_credit = "sources" in text.parent.parent["ids"]  # where a lone letter is an initial
        if isinstance(text.parent, nodes.paragraph | nodes.strong | nodes.emphasis) and not is_credit:
            text.parent.replace(text, nodes.raw("", typeset(text.astext()), format="html"))


def setup(app):
    app.connect("doctree-resolved", typeset_lesson)
    app.add_html_math_renderer("svg", (write_formula, None), (write_formula, None))
