"""The ``ratesim`` command.

A study is a package with ``add_arguments(parser)``, which adds the options of its own, and
``reproduce(out, *, full, data, **those_options)``, which returns its claims.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from ratesim.errors import RatesimError

# name: (package, help). Only the study that is named is imported, which keeps --help quick.
STUDIES = {
    "emergent-pc": (
        "ratesim.analyses.studies.emergent_pc",
        "predictive coding emerges from minimising activity (de Groot 2020)",
    ),
    "sdpc": (
        "ratesim.analyses.studies.sdpc",
        "feedback in sparse deep predictive coding shapes association fields (Boutin et al. 2019)",
    ),
}


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """The parser, complete for whichever study `arguments` names."""
    parser = argparse.ArgumentParser(prog="ratesim", description="Rate-based neural networks.")
    parser.add_argument("--version", action="version", version=f"ratesim {version('ratesim')}")
    commands = parser.add_subparsers(required=True, title="commands")
    about = "run a published study, and check its claims"
    reproduce = commands.add_parser("reproduce", help=about, description=about)
    studies = reproduce.add_subparsers(required=True, title="studies")
    for name, (package, summary) in STUDIES.items():
        study = studies.add_parser(name, help=summary, description=summary)
        study.set_defaults(package=package)
        study.add_argument(
            "--out", type=Path, required=True, metavar="DIR", help="folder for the results"
        )
        study.add_argument("--full", action="store_true", help="run the whole, longer study")
        study.add_argument("--data", type=Path, metavar="DIR", help="folder that holds the data")
        if name in arguments[:2]:
            import_module(package).add_arguments(study)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A claim that fails is a result: status 0."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no Greek letters
        sys.stdout.reconfigure(errors="replace")
    try:
        options = vars(build_parser(arguments).parse_args(arguments))
        claims = import_module(options.pop("package")).reproduce(**options)
    except (RatesimError, OSError) as error:
        print(f"ratesim: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nratesim: interrupted", file=sys.stderr)
        return 130

    from ratesim.analyses.studies.claims import claims_as_text

    print(claims_as_text(claims))
    print(f"Report: {options['out'] / 'report.html'}")
    return 0
