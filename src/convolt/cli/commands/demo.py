"""`convolt demo`."""

from convolt.cli.commands.train import print_run_summary
from convolt.cli.options import OverwriteOption, RunOutputOption


def run_demo(out: RunOutputOption = None, overwrite: OverwriteOption = False) -> None:
    """Train a small CNN offline. The data is a subset of Fashion-MNIST."""
    from convolt.api.training import train

    print_run_summary(train("sample", effort="quick", epochs=5, out=out, overwrite=overwrite))
