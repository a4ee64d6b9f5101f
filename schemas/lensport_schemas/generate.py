"""Write the JSON Schemas of our types: `python -m lensport_schemas.generate`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from lensport_schemas import manifest, messages, recipe, reports, requests

FOLDER = Path(__file__).parent / "json"
TYPES: dict[str, Any] = {
    "request": requests.AnalyzeRequest,
    "message": messages.Message,
    "manifest": manifest.Manifest,
    "recipe": recipe.Recipe,
    "fit-report": reports.FitReport,
    "validation": reports.Validation,
    "golden": reports.Golden,
}


def schema_files() -> dict[str, str]:
    """Each schema's text, by file name."""
    dialect = {"$schema": "https://json-schema.org/graph/2020-12/schema"}
    return {
        f"{name}.schema.json": json.dumps(dialect | msgspec.json.schema(kind), indent=2) + "\n"
        for name, kind in TYPES.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in schema_files().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
