"""Write a bundle's README, which is also its model card on the Hub."""

import html
import re
from typing import Any

import yaml

from lensport.terminal import printable
from lensport_schemas.manifest import Manifest, NamedLens
from lensport_schemas.reports import Check, Validation

# This matches what Markdown could take for markup or a link. An underscore between two letters is neither.
_MARKUP = re.compile(r"[\\`*\[\]|#~$@]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])", re.IGNORECASE)
_CARD = """---
{front}---

# Jacobian lens for {title}

A lensport bundle: `{name}` at revision `{model.revision}`
as ONNX in {dtype}, with a Jacobian lens and a logit lens at {sites} sites. It holds the model's weights,
so the model's licence applies to it.

```sh
lensport verify BUNDLE
lensport serve BUNDLE --revision {model.revision}
```

`BUNDLE` is this folder, or `owner/repo@revision` on the Hub.

## Lenses

| Name | Method | Prompts | Source | Fitted on these weights |
|---|---|---|---|---|
{lenses}

{approximation}`fit-report.json` has the corpus and how well its halves agree.

## Validation

Measured against PyTorch with {runtime} on the CPU. Logit errors are in standard deviations of their row.

| Check | Measured | Tolerance |
|---|---|---|
{checks}
{limitations}"""
_APPROXIMATION = """A mean-field lens is an approximation. It multiplies the layers' mean Jacobians, and so ignores
how they vary together.

"""


def model_card(manifest: Manifest, validation: Validation, license: Any) -> str:
    front = {
        "library_name": "blah-jlens",
        "base_model": manifest.model.repo_id,
        "license": license or "unknown",
        "tags": ["interpretability", "jacobian-lens", "blah-evals", "evals.blah.dev"],
    }
    limitations = "".join(f"- {_as_text(text)}\n" for text in validation.known_limitations)
    return _CARD.format(
        front=yaml.safe_dump(front, sort_keys=False),
        model=manifest.model,
        title=_as_text(manifest.model.repo_id),
        name=_as_code(manifest.model.repo_id),
        lenses="\n".join(map(_lens_row, manifest.lensport.lenses)),
        approximation=_APPROXIMATION if any(lens.approximate for lens in manifest.lensport.lenses) else "",
        dtype=" and ".join(filter(None, (manifest.lensport.recipe.quantize, manifest.lensport.dtype))),
        sites=len(manifest.sites),
        runtime=validation.runtime_version,
        checks="\n".join(_row(check) for check in validation.tests if check.status != "skip"),
        limitations=f"\n## Limitations\n\n{limitations}" if limitations else "",
    )


def _lens_row(lens: NamedLens) -> str:
    match = {"fingerprint": "yes", "other": "no"}.get(lens.origin.model_match, "not proved")
    source = _as_code(lens.origin.source)
    method = f"{lens.method} (an approximation)" if lens.approximate else lens.method
    return f"| {lens.name} | {method} | {lens.n_prompts or 'not recorded'} | `{source}` | {match} |"


def _as_text(text: str) -> str:
    """Escape text to one line that Markdown shows as it is. Notes may quote a lens's file, which anyone can write."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split()))), quote=False)


def _as_code(text: str) -> str:
    """Make text safe between backticks. Nothing can be escaped there, so doubtful characters are replaced."""
    return re.sub(r"[^\w .@/:#+=-]", "?", text)


def _row(check: Check) -> str:
    measured = ", ".join(f"{name} {value:g}" for name, value in check.measurements.items())
    return f"| {check.name} | {measured} | {'' if check.tolerance is None else f'{check.tolerance:g}'} |"
