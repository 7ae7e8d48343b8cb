"""`async-rlhf report`: write a run's report.html."""

from collections.abc import Sequence

from async_rlhf.cli.parser import Parser
from async_rlhf.tracking.report import write_report
from async_rlhf.tracking.text import printable


def main(argv: Sequence[str]) -> int:
    parser = Parser("report")
    parser.add_argument("run", metavar="RUN")
    print(printable(str(write_report(parser.read(argv).run))))
    return 0
