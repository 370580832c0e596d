"""A pytest plugin that writes results after every test, so that a process which is killed loses none."""

from pathlib import Path

from parity_tests.report import Report


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, required=True, help="a JSON file; failures go beside it as .txt")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("journal")))


class Journal:
    def __init__(self, path: Path) -> None:
        self.path, self.report = path, Report()

    def pytest_runtest_logreport(self, report):
        self.report.record(report)
        self.report.write(partial := self.path.with_suffix(".partial"))
        partial.replace(self.path)
        if report.failed:
            with self.path.with_suffix(".txt").open("a", encoding="utf-8") as file:
                file.write(f"FAILED {report.nodeid}\n{report.longreprtext}\n\n")
