"""One measured line of `validation.json`."""

from lensport.errors import LensportError
from lensport_schemas.reports import Check


def check(name: str, tolerance: float, errors: dict[str, float], **context: float) -> Check:
    """Record a passed check, or raise if any of `errors` is over the tolerance. `context` is only recorded."""
    for what, error in errors.items():
        if not error <= tolerance:
            raise LensportError(
                f"the export disagrees with PyTorch, so no bundle was kept: {name} has {what} {error:.3g}, "
                f"over the tolerance of {tolerance:.3g}"
            )
    measurements = {key: rounded(value, 3) for key, value in (errors | context).items()}
    return Check(name=name, status="pass", measurements=measurements, tolerance=tolerance)


def rounded(value: float, digits: int) -> float:
    return value if isinstance(value, int) else float(f"{value:.{digits}g}")
