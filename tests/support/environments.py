"""Clean virtual environments, outside the checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(folder, *requirements):
    """Installed at the tested versions. Gives its `bin` folder."""
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    if requirements:
        install(folder / "venv/bin", *requirements)
    return folder / "venv/bin"


def install(programs, *requirements):
    options = ["--quiet", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run([programs / "python", "-m", "pip", "install", *options, *requirements], check=True)
