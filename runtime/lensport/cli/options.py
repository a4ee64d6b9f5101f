"""Arguments that several commands share."""

from typing import Annotated

import typer

from lensport.backend.device import Provider

BundleArgument = Annotated[str, typer.Argument(help="A bundle's folder, or owner/repo@revision on the Hub.")]
ProviderOption = Annotated[
    Provider,
    typer.Option(envvar="LENSPORT_PROVIDER", help="auto takes CUDA where it works; cuda never falls back."),
]
DeviceIdOption = Annotated[int, typer.Option(envvar="LENSPORT_DEVICE_ID", min=0, help="Which GPU, numbered from 0.")]
