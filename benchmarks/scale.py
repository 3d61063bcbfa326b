"""Time and memory as the input grows tenfold: python benchmarks/scale.py --help."""

import time

import typer
from common import fresh_prompts, scratch, table, timed_calls, timed_command

import prss
from prss import Thresholds, testbed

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
def scan_parts(count: int = 10_000) -> None:
    """Where a scan's time goes."""
    pipe, prompts = testbed.load_pipeline(), fresh_prompts("scan", count)
    with (
        timed_calls(pipe.unet) as denoiser,
        timed_calls(pipe.text_encoder) as encoder,
    ):
        started = time.perf_counter()
        prss.scan(pipe, prompts, testbed.load_thresholds(), progress=False)
        whole = time.perf_counter() - started
    parts = {"denoiser": denoiser, "text encoder": encoder}
    line = {name: f"{sum(x for _, x in calls) / whole:.0%}" for name, calls in parts.items()}
    table(f"prss.scan of {count} prompts on the testbed", [{"time": f"{whole:.0f} s"} | line])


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
