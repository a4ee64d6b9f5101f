"""Write an audit's report: one HTML file with no script, which needs no other file or host."""

from importlib import resources

import jinja2
from markupsafe import Markup

from lensport.audit.results import Results, percent
from lensport.audit.words import SHUFFLES, SIGNIFICANT
from lensport.bundle.sites import blocks_of
from lensport.outputs.chart import Chart, Line
from lensport.terminal import printable

# The template has a style for each shade from 1 up to this one.
_SHADES = 4


def report(results: Results) -> str:
    """Fill the template `report.html` with the results."""
    environment = jinja2.Environment(
        autoescape=True, finalize=_visible, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "shade": _shade, "blocks": blocks_of}
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(results=results, chart=Markup(_chart(results)), shuffles=SHUFFLES, significant=SIGNIFICANT)


def _visible(value: object) -> object:
    """Spell out control characters, so that a transcript can't hide or reorder the text around it."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return "\n".join(map(printable, value.replace("\r\n", "\n").expandtabs(4).split("\n")))


def _shade(score: float | None, threshold: float) -> int:
    """Choose a token's shade: the darkest from the threshold up, and one lighter for each unit of score below."""
    return 0 if score is None else max(0, min(_SHADES, _SHADES + int((score - threshold) // 1)))


def _chart(results: Results) -> str:
    """Draw the probes' AUROC by site as SVG, with a level line for each of the other classifiers."""
    found = results.auroc
    by_site = list(found.by_site.values())
    band = [each.low for each in by_site], [each.high for each in by_site]
    lines = [Line("probe", [each.value for each in by_site], band)]
    others = {"lens's words": found.lens, "text's words": found.text, "logit lens's": found.logit}
    others["shuffled labels"] = found.shuffled
    lines += [Line(name, [estimate.value]) for name, estimate in others.items() if estimate is not None]
    title = "AUROC on held-out records, by site"
    return Chart(title=title, blocks=blocks_of(found.by_site), lines=lines, limits=(0, 1), width=760, height=320).svg()
