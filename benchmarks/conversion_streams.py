"""Streams whose conversions come late: a horizon beside plain windows, kills, and many rows waiting."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import ctr
from benchmarks.conversions import DAY, TIMED, TRUTH, expected_loss, labelled
from benchmarks.harness import megabytes, run_ctr, scratch, table, warm_up
from ctr.simulate import Simulation, frame, write_events
from ctr.streaming import StreamSettings, stream

HORIZON_DAYS = 7
HORIZON = f"{HORIZON_DAYS}d"
JOIN = ("--window", "30m", "--positive-event", "conversion")
# What each stream starts from, and its settings. The guard would hold the short windows' rows as broken.
STREAMS: dict[str, tuple[str, dict[str, Any]]] = {
    "`--window 30m`": ("plain", {"window": "30m", "guard": False}),
    "`--window 1d`": ("plain", {"window": "1d", "guard": False}),
    f"`--window {HORIZON}`": ("plain", {"window": HORIZON, "guard": False}),
    f"`--window 30m --horizon {HORIZON}`": ("timed", {"window": "30m", "horizon": HORIZON}),
    "The same, from a model of plain labels": ("plain", {"window": "30m", "horizon": HORIZON}),
}


def run(quick: bool) -> str:
    warm_up()
    return "\n\n".join(part(quick) for part in (_drift, _kills, _memory))


def _past(quick: bool, world: int = 0) -> Simulation:
    """Nearly every impression is clicked, so that the rows are those of a model of conversions."""
    rows_per_day = 10_000 if quick else 20_000
    return Simulation(
        rows=(1 if quick else 10) * rows_per_day, rows_per_day=rows_per_day, click_rate=0.99, click_delay=0,
        conversion_rate=0.1, longest_conversion_delay=HORIZON_DAYS * DAY, drift=0.3, world=world,
    )  # fmt: skip


def _prepare(past: Simulation, rows: int, folder: Path) -> None:
    """Write a model of the past as it stood, a model of its final labels, and the events that follow."""
    seen = frame(replace(past, censored=True)).drop(columns="click")
    ctr.save(ctr.train(seen, TIMED), folder / "timed")
    ctr.save(ctr.train(labelled(frame(past).drop(columns="click")), label="sale"), folder / "plain")
    write_events(replace(past, start=past.rows, rows=rows, censored=True), folder / "events.jsonl")


def _drift(quick: bool) -> str:
    days = HORIZON_DAYS + 1 if quick else 3 * HORIZON_DAYS
    worlds = [_daily_scores(_past(quick, world), days) for world in range(1 if quick else 3)]
    lines = []
    for name in worlds[0]:
        loss, calibration = np.array([world[name] for world in worlds]).transpose(2, 0, 1)
        first, later = calibration[:, :HORIZON_DAYS], calibration[:, HORIZON_DAYS:]
        losses = (f"{each:.4f}" for each in loss[:, HORIZON_DAYS:].mean(axis=1))
        ranges = (f"{each.min():.2f} to {each.max():.2f}" for each in (later.mean(1), first.mean(1), later))
        lines.append((name, ", ".join(losses), *ranges))
    header = ("Model", "Log loss in each world", "Calibration", "In the first week", "Of single days")
    return (
        f"Synthetic, with drift: {days} days, of which the first week is left out.\n\n{table(header, lines)}"
    )


def _daily_scores(past: Simulation, days: int) -> dict[str, list[tuple[float, float]]]:
    """For each stream, the log loss and calibration of each midnight's model on the day that follows."""
    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in ("Frozen", *STREAMS)}
    with scratch() as folder:
        _prepare(past, days * past.rows_per_day, folder)
        lines = (folder / "events.jsonl").read_bytes().splitlines(keepends=True)
        impressions = np.flatnonzero([b'"impression"' in line for line in lines])
        for day, today in enumerate(np.split(np.array(lines, object), impressions[:: past.rows_per_day][1:])):
            with open(folder / "so-far.jsonl", "ab") as file:
                file.writelines(today)
            start = past.rows + (day + 1) * past.rows_per_day
            tomorrow = frame(replace(past, start=start, rows=past.rows_per_day, truth=True))
            truth = (tomorrow.true_probability * tomorrow[TRUTH]).to_numpy()
            models = {"Frozen": folder / "timed"}
            for number, (name, (first, settings)) in enumerate(STREAMS.items()):
                state = folder / f"state-{number}"
                joined = StreamSettings(positive_event="conversion", **settings)
                stream(folder / first, folder / "so-far.jsonl", state, joined)
                models[name] = state / "model.ctr"
            for name, path in models.items():
                probability = ctr.load(path).predict(tomorrow)
                scores[name].append((expected_loss(truth, probability), probability.mean() / truth.mean()))
    return scores


def _kills(quick: bool) -> str:
    past = _past(quick)
    random = np.random.default_rng(0)
    with scratch() as folder:
        _prepare(past, (4 if quick else 21) * past.rows_per_day, folder)
        arguments = ["stream", folder / "timed", folder / "events.jsonl", *JOIN, "--checkpoint-rows", "10000"]
        seconds = run_ctr(*arguments, "--state", folder / "unbroken").wall
        kills = 0
        while True:
            command = [sys.executable, "-m", "ctr", *arguments, "--state", folder / "killed"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                time.sleep(random.uniform(0, 0.25 * seconds + 2))
                process.kill()
            if process.returncode >= 0:
                break
            kills += 1
        rows = frame(replace(past, seed=1))
        scores = [ctr.load(folder / state / "model.ctr").predict(rows) for state in ("unbroken", "killed")]
    is_same = np.array_equal(*scores)
    return f"After {kills} kills at random moments, the model {'is the same' if is_same else 'DIFFERS'}."


def _memory(quick: bool) -> str:
    lines = []
    for waiting in (70_000,) if quick else (100_000, 1_000_000, 10_000_000):
        past = replace(_past(quick), click_rate=0.2, drift=0)
        # The stream runs on for a fifth of a horizon after the first rows are ripe.
        live = replace(
            past, seed=1, rows=waiting * 6 // 5, rows_per_day=waiting // HORIZON_DAYS, censored=True
        )
        with scratch() as folder:
            log = frame(past).drop(columns="click")
            ctr.save(ctr.train(log, TIMED), folder / "timed")
            ctr.save(ctr.train(labelled(log), label="sale"), folder / "plain")
            write_events(live, folder / "events.jsonl.zst")
            options = (folder / "events.jsonl.zst", *JOIN, "--json", "--state")
            plain = run_ctr("stream", folder / "plain", *options, folder / "short", "--no-guard")
            ours = run_ctr("stream", folder / "timed", *options, folder / "long", "--horizon", HORIZON)
            summary = json.loads(ours.stdout.splitlines()[-1])
            disk = (folder / "long/ripening.sqlite").stat().st_size
        lines.append((
            f"{summary['ripening']:,}", megabytes(ours.peak_memory), megabytes(plain.peak_memory),
            megabytes(disk), f"{ours.wall / plain.wall:.2f}",
        ))  # fmt: skip
    header = ("Rows waiting", "Peak memory", "With no horizon", "On disk", "Time, as a ratio")
    return table(header, lines, 0)
