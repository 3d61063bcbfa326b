"""Breaks each part of the core in turn, and lists the breaks that no test notices.

    python benchmarks/mutations.py [PATH_PART ...]

A break forces a condition, drops one of its terms or a statement, or triples a setting. It faces
the quickest tests that reach its line, for SECONDS_EACH (30). Verdicts are kept, so a second run
tries only what survived or is new. It needs `fork`, so not Windows.
"""

import ast
import json
import os
import signal
import sys
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import pytest
import torch

SOURCE = Path("src/prss").resolve()
PARTS = ["core/*.py", "detectors/*.py", "remedies/*.py", "hosts/diffusers/steps.py"]
PARTS += ["hosts/diffusers/host.py", "hosts/diffusers/branches.py"]
SUITES = "core guard watch extend rivals mathematics parity calibration own_pipelines families"
SUITES += " core_parts host auto estimates stock_features testbed unaided"
TESTS = [f"tests/test_{name}.py" for name in SUITES.split()]
FOLDER = Path("build/benchmarks/mutations")
SECONDS = int(os.environ.get("SECONDS_EACH", 30))
FILES = sorted(file for part in PARTS for file in SOURCE.glob(part))


class Break(NamedTuple):
    file: Path
    node: Any
    text: str

    @property
    def name(self) -> str:
        was = " ".join(ast.unparse(self.node).split())[:90]
        return f"{self.file.relative_to(SOURCE)}: {was} -> {self.text[:60]}"

    def source(self) -> bytes:
        lines, node = self.file.read_bytes().splitlines(keepends=True), self.node
        head = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        tail = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(
            lines[node.end_lineno :]
        )
        return head + self.text.encode() + tail


def breaks(file: Path) -> Iterator[Break]:
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.If | ast.IfExp) and "TYPE_CHECKING" not in ast.unparse(node.test):
            if ":=" not in ast.unparse(node.test):
                yield Break(file, node.test, "False")
                if not isinstance(getattr(node, "body", None), list) or node.orelse:
                    yield Break(file, node.test, "True")
        elif isinstance(node, ast.BoolOp) and ":=" not in ast.unparse(node):
            for dropped in node.values:
                # `x or 0` is there for the type checker.
                if not isinstance(dropped, ast.Constant):
                    yield Break(file, dropped, str(isinstance(node.op, ast.And)))
        elif isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant):
            yield Break(file, node, "pass")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Attribute | ast.Subscript):
                yield Break(file, node, "pass")
            elif type(value := getattr(node.value, "value", None)) in (int, float) and value:
                yield Break(file, node, ast.unparse(node) + " * 3")


class Reach:
    """Notes each test's time, and the lines of the core that it runs."""

    def __init__(self) -> None:
        self.tests: dict[str, set[str]] = defaultdict(set)
        self.seconds: dict[str, float] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Any:
        watched, started = set(map(str, FILES)), time.perf_counter()

        def note(frame: Any, *_: Any) -> Any:
            if (file := frame.f_code.co_filename) in watched:
                self.tests[f"{file}:{frame.f_lineno}"].add(item.nodeid)
                return note

        sys.settrace(note)
        try:
            return (yield)
        finally:
            sys.settrace(None)
            self.seconds[item.nodeid] = time.perf_counter() - started


def in_a_child(work: Any, seconds: int) -> int:
    """Its exit status. The libraries are imported already, and prss is not."""
    if not (child := os.fork()):
        signal.alarm(seconds)
        os.dup2(quiet := os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(quiet, 2)
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def survey() -> int:
    status = pytest.main(TESTS, [reach := Reach()])
    tests = {line: sorted(names) for line, names in reach.tests.items()}
    (FOLDER / "reach.json").write_text(json.dumps([tests, reach.seconds]))
    return status


def is_noticed(broken: Break, tests: dict[str, list[str]], seconds: dict[str, float]) -> bool:
    lines = (f"{broken.file}:{at}" for at in range(broken.node.lineno, broken.node.end_lineno + 1))
    reaching = {test for line in lines for test in tests.get(line, ())}
    # A setting is read on import, and matters to whatever runs its file.
    reaching = reaching or {x for k, v in tests.items() if str(broken.file) in k for x in v}
    # Those that take the rarest turns nearby come first, and then the quickest.
    nearby = [tests.get(f"{broken.file}:{broken.node.lineno + at}", ()) for at in range(-8, 9)]
    rarity = {x: min((len(line) for line in nearby if x in line), default=0) for x in reaching}
    ranked, turn = [], defaultdict(int)
    for test in sorted(reaching, key=seconds.__getitem__):
        turn[function := test.partition("[")[0]] += 1
        ranked.append((seconds[test] * turn[function] ** 0.5 * max(rarity[test], 1), test))
    chosen = [test for _, test in sorted(ranked)]
    spent = list(accumulate(map(seconds.__getitem__, chosen)))
    chosen = chosen[: 1 + bisect(spent, SECONDS)]

    def work() -> int:
        stock = SourceFileLoader.get_code
        SourceFileLoader.get_code = lambda loader, name: (
            compile(broken.source(), loader.path, "exec")
            if loader.path == str(broken.file)
            else stock(loader, name)
        )
        return pytest.main(["-x", "-p", "no:cacheprovider", *chosen])

    # A break that makes the loop endless is noticed too.
    return bool(chosen) and in_a_child(work, 3 * SECONDS) != 0


def main(only: list[str]) -> None:
    torch.set_num_threads(1)
    diffusers.StableDiffusionPipeline, diffusers.FluxPipeline  # noqa: B018
    FOLDER.mkdir(parents=True, exist_ok=True)
    if in_a_child(survey, 3600):
        raise SystemExit("The tests fail with nothing broken.")
    tests, seconds = json.loads((FOLDER / "reach.json").read_text())
    log = FOLDER / "noticed.txt"
    noticed = set(log.read_text().splitlines()) if log.exists() else set()
    files = [file for file in FILES if not only or any(part in str(file) for part in only)]
    tried, survivors = [each for file in files for each in breaks(file)], 0
    for broken in tried:
        key = f"{broken.name} @ {broken.file.read_text().splitlines()[broken.node.lineno - 1]}"
        if key in noticed:
            continue
        if is_noticed(broken, tests, seconds):
            with log.open("a") as file:
                print(key, file=file)
        else:
            survivors += 1
            print(f"line {broken.node.lineno} of {broken.name}", flush=True)
    print(f"The tests noticed {len(tried) - survivors} of {len(tried)} breaks.")


main(sys.argv[1:])
