"""The command line: the only part that knows Hydra."""

from jaxfid.cli.entry import main

__all__ = ["main"]
