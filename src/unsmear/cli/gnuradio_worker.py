"""`unsmear gnuradio-worker`."""

import click


@click.command("gnuradio-worker", hidden=True)
def gnuradio_worker() -> None:
    """Serve one GNU Radio block over standard input and output. The block starts this command itself."""
    from unsmear.gnuradio.worker import run_worker

    run_worker()
