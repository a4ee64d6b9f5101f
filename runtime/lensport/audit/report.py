"""An audit's report: one HTML file with no script, which needs no other file or host."""

from importlib import resources

import jinja2
from markupsafe import Markup

from lensport.audit.results import Results, percent
from lensport.audit.words import SHUFFLES, SIGNIFICANT
from lensport.bundle.sites import blocks_of
from lensport.outputs.chart import Chart, Line
from lensport.terminal import printable

_SHADES = 4


def report(results: Results) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=_visible, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "shade": _shade, "blocks": blocks_of}
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(results=results, chart=Markup(_chart(results)), shuffles=SHUFFLES, significant=SIGNIFICANT)


def _visible(value: object) -> object:
    """Control characters are spelled out, so that a transcript can't hide or reorder the text around it."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return "\n".join(map(printable, value.replace("\r\n", "\n").expandtabs(4).split("\n")))


def _shade(score: float | None, threshold: float) -> int:
    """The darkest from the threshold up, and one lighter for each standard deviation below it."""
    return 0 if score is None else max(0, min(_SHADES, _SHADES + int((score - threshold) // 1)))


def _chart(results: Results) -> str:
    found = results.auroc
    by_site = list(found.by_site.values())
    band = [each.low for each in by_site], [each.high for each in by_site]
    lines = [Line("probe", [each.value for each in by_site], band)]
    others = {"lens's words": found.lens, "text's words": found.text, "logit lens's": found.logit}
    for name, estimate in (others | {"shuffled labels": found.shuffled}).items():
        lines += [] if estimate is None else [Line(name, [estimate.value])]
    title, blocks = "AUROC on held-out records, by site", blocks_of(found.by_site)
    return Chart(title=title, blocks=blocks, lines=lines, limits=(0, 1), width=760, height=320).svg()
