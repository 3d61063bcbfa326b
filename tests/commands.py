"""Runs the command line in this process, which spares each test the import of torch."""

import json

from typer.testing import CliRunner

from prss import testbed
from prss.cli.app import app
from prss.datasets.prompts import read_prompts
from prss.datasets.training_sets import read_dataset

PLANTS = read_dataset(testbed.PLANTED).items
ORDINARY = read_prompts(testbed.DATA / "ordinary.txt")


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments):
    """The one line that a refused command prints."""
    (line,) = [x for x in run(*arguments, status=1).stderr.splitlines() if x.startswith("Error: ")]
    return line


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
