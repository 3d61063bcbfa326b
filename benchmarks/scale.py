"""Time and memory as the input grows tenfold: python benchmarks/scale.py --help."""

import typer
from common import fresh_prompts, scratch, table, timed_command

from prss import Thresholds

app = typer.Typer()


@app.command()
def scan() -> None:
    def line(count: int) -> dict[str, object]:
        folder = scratch(f"scan-{count}")
        (prompts := folder / "prompts.txt").write_text("\n".join(fresh_prompts("scan", count)))
        command = ["scan", prompts, "--model", "testbed", "--out", folder / "scan.jsonl"]
        return {"prompts": count} | timed_command(command)

    table("prss scan on the testbed", map(line, (10_000, 100_000)))


@app.command()
def evaluate() -> None:
    """Two steps an image, since it is the number of rows that matters here."""

    def line(count: int) -> dict[str, object]:
        folder = scratch(f"evaluate-{count}")
        (prompts := folder / "prompts.txt").write_text("\n".join(fresh_prompts("scale", count)))
        Thresholds(20, 20, 40).save(limits := folder / "thresholds.json")
        command = ["evaluate", "--model", "testbed", "--ordinary", prompts, "--out", folder / "run"]
        command += ["--thresholds", limits, "--steps", 2, "--signals", "magnitude"]
        command += ["--methods", "delayed-guidance", "--flags", "20,30,40"]
        return {"ordinary prompts": count} | timed_command(command)

    table("prss evaluate on the testbed", map(line, (300, 3000)))


app()
