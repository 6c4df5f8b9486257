"""The bar that shows a model at work."""

import sys

from tqdm.auto import tqdm

from jaxfid.runtime import devices
from jaxfid.study.names import escaped


def progress_bar(model: str, work: str, total: int, quiet: bool = False) -> tqdm:
    """Only the leader shows one. A log file gets a line every ten seconds."""
    return tqdm(
        total=total,
        desc=f"{escaped(model)}: {work}",
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 10,
        smoothing=0,
        disable=quiet or not devices.is_leader(),
    )
