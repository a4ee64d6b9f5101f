"""Run the command line as `python -m lensport`."""

from lensport.cli import main

main()
