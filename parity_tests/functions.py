"""The pytest plugin behind `--function`: it runs flash-attn's grids on a maintainer's functions alone."""

import sys
import warnings

import pytest

from benchmarks.text import spell_line, spell_lines
from parity_tests.harness.function import DeclinedError, FunctionError, LoadError, load_function
from parity_tests.harness.grid import label
from parity_tests.harness.judge import ParityError
from parity_tests.report import Report


class FunctionRun:
    def __init__(self, config: pytest.Config, report: Report) -> None:
        self.report = report
        self.functions = []
        sys.path.insert(0, str(config.invocation_params.dir))
        for name in dict.fromkeys(config.getoption("function")):
            try:
                with warnings.catch_warnings(action="default"):  # Only this project's warnings are errors.
                    self.functions.append(load_function(name))
            except LoadError as error:
                raise pytest.UsageError(f"--function={spell_line(name)}: {spell_lines(error)}") from None
        report.functions = {function.name: function.missing for function in self.functions}

    def pytest_generate_tests(self, metafunc):
        if not (marker := metafunc.definition.get_closest_marker("function_grid")):
            return
        level, cover, full = marker.args
        params = {}  # By id, since cases that differed only in a missing option are now the same.
        for function in (each for each in self.functions if each.level == level):
            for cases, marks in ((cover, []), (full, [pytest.mark.full_grid])):
                for case in (each.without(function.missing) for each in cases):
                    name = f"{function.name}-{label(case)}"
                    params.setdefault(name, pytest.param(function, case, id=name, marks=marks))
        metafunc.parametrize(("function", "case"), list(params.values()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        levels = {function.level for function in self.functions}
        markers = [item.get_closest_marker("function_grid") for item in items]
        items[:] = [
            item for item, mark in zip(items, markers, strict=True) if mark and mark.args[0] in levels
        ]
        for item in items:
            item.add_marker(pytest.mark.filterwarnings("default"))

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        """Shows a failure without the suite's own frames, which tell the maintainer nothing."""
        name = pyfuncitem.funcargs["function"].name
        try:
            return (yield)
        except DeclinedError as error:
            pyfuncitem.user_properties.append(("declined", [name, str(error)]))
            raise pytest.skip.Exception(spell_line(f"{name} declined the case: {error}")) from None
        except (FunctionError, ParityError) as error:
            raise pytest.fail.Exception(spell_lines(error), pytrace=False) from None

    def pytest_sessionfinish(self, session):
        if self.report.unchecked() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
