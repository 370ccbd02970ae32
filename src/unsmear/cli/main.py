"""The `unsmear` command. Subcommands import the library lazily, to keep startup fast."""

import io
import sys
from collections.abc import Sequence

import click

import unsmear as us
from unsmear.cli.demo import demo
from unsmear.cli.equalize import equalize
from unsmear.cli.gnuradio_worker import gnuradio_worker
from unsmear.cli.info import info
from unsmear.cli.options import sanitize_text
from unsmear.cli.progress import log_to_stderr
from unsmear.cli.reproduce import reproduce
from unsmear.cli.simulate import simulate
from unsmear.cli.sweep import sweep

EXIT_BAD_INPUT, EXIT_NO_LOCK, EXIT_INTERRUPTED = 2, 3, 130  # 130 is the shell's 128 + SIGINT.


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="unsmear")
def command() -> None:
    """Equalize a received waveform to symbols, LLRs and a BER, with no manual tuning.

    Exit status: 0 success, 2 invalid input, 3 no lock.
    """


for subcommand in (demo, equalize, gnuradio_worker, info, reproduce, simulate, sweep):
    command.add_command(subcommand)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe's encoding lacks characters such as those of z⁻¹.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_stderr():
            return command.main(arguments, prog_name="unsmear", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.ClickException as error:
        return _report_error(error.format_message(), EXIT_BAD_INPUT)
    except click.Abort:
        return _report_error("interrupted", EXIT_INTERRUPTED)
    except MemoryError:
        return _report_error("there is not enough memory for this capture and model", EXIT_BAD_INPUT)
    except OSError as error:  # For example, standard output is redirected to a full disk.
        return _report_error(str(error), EXIT_BAD_INPUT)
    except us.UnsmearError as error:
        return _report_error(str(error), EXIT_NO_LOCK if isinstance(error, us.NoLockError) else EXIT_BAD_INPUT)


def _report_error(message: str, exit_status: int) -> int:
    print("unsmear:", sanitize_text(message), file=sys.stderr)
    return exit_status
