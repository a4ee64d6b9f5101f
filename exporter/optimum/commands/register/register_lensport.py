"""`optimum-cli export lensport MODEL OUT`. optimum finds this module in its namespace package."""

import sys
from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo
from optimum.commands.export.base import ExportCommand


class LensportExportCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="lensport", help="Export a model and its Jacobian lens as a lensport bundle.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        parser.add_argument("model", help="A Hub id, a model's folder or a recipe.")
        parser.add_argument("out", help="The bundle's folder.")
        parser.add_argument("options", nargs=REMAINDER, help="Any options of `lensport export`.")

    def run(self) -> None:
        from lensport.cli import main

        sys.argv[1:] = ["export", self.args.model, "--out", self.args.out, *self.args.options]
        main()


REGISTER_COMMANDS = [(LensportExportCommand, ExportCommand)]
