"""The libraries whose versions can change a lens or a bundle."""

from importlib import metadata

FIT = ("lensport", "numpy", "tokenizers", "torch", "transformers")
EXPORT = (*FIT, "jinja2", "onnx", "onnx-ir", "onnxscript")


def versions(names: tuple[str, ...]) -> dict[str, str]:
    """Return the installed version of each of these libraries."""
    return {name: metadata.version(name) for name in sorted(names)}
