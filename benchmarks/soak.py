"""A stream that is left alone through ordinary bad days, and killed again and again. Synthetic events."""

import json
import multiprocessing
import shutil
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import ctr
from benchmarks.harness import scratch, table
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import Rows
from ctr.simulate import Simulation, frame
from ctr.streaming import StreamSettings, stream
from ctr.streaming.guard import Withheld
from ctr.streaming.pipeline import Pipeline
from ctr.streaming.publisher import Publisher

TRAINING_ROWS, RETRAINING_ROWS, NEXT_ROWS = 20_000, 60_000, 4000
CHECKPOINTS = 400  # of the unbroken run
# As shares of the log.
NEW_PUBLISHER, HAND_OVER = 0.15, 0.6
CLICKS_FIRST, REPEATED, SHIFTED, LAGGING, TWO_SERVERS = (
    (0.19, 0.23), (0.25, 0.28), (0.3, 0.34), (0.4, 0.5), (0.52, 0.56),
)  # fmt: skip
DEAD_SLICE, LEAKING, FADING = (0.63, 0.68), (0.75, 0.79), (0.82, 0.92)
STRETCHES = {
    "A sound feed": 0,
    "A rarely clicked publisher takes 60% of the traffic": NEW_PUBLISHER,
    "Each hour's clicks come first": CLICKS_FIRST[0],
    "Each ten minutes' events come twice": REPEATED[0],
    "Labels are shifted by a row": SHIFTED[0],
    "Clicks lag by 25 minutes": LAGGING[0],
    "Two servers take turns to write an hour": TWO_SERVERS[0],
    "A retrained model is adopted": HAND_OVER,
    "One device loses its clicks": DEAD_SLICE[0],
    "A column is filled after the click": LEAKING[0],
    "Nine clicks in ten fade": FADING[0],
}


@dataclass(frozen=True)
class Served:
    """The model that is served after a checkpoint. Losses are shares above the best possible."""

    share_of_log: float
    is_new: bool
    is_holding: bool
    regret: float
    frozen_regret: float

    @property
    def against_frozen(self) -> float:
        return (1 + self.regret) / (1 + self.frozen_regret) - 1


def run(quick: bool) -> str:
    size, kills = (200_000, 6) if quick else (1_800_000, 200)
    log = _world(Simulation(TRAINING_ROWS + size + NEXT_ROWS, drift=0.1, truth=True, rows_per_day=size // 9))
    live, first_part = log[TRAINING_ROWS:-NEXT_ROWS].reset_index(drop=True), int(HAND_OVER * size)
    with scratch() as folder:
        first = _trained(log[:TRAINING_ROWS], folder / "first.ctr")
        second = _trained(live[first_part - RETRAINING_ROWS : first_part], folder / "second.ctr")
        broken = _broken(live)
        events = _events(broken)
        served, killed = [], 0
        cut = int(np.flatnonzero(events.id == live.id[first_part])[0])
        for model, part, share in ((first, events[:cut], HAND_OVER), (second, events[cut:], 1 - HAND_OVER)):
            with open(folder / "events.csv", "a") as file:
                part.to_csv(file, index=False, header=model == first)
            served += _unbroken(model, folder, log[TRAINING_ROWS:], len(events) // CHECKPOINTS)
            killed += _killed(model, folder, part.index[0], len(part), round(share * kills))
        states = [folder / name for name in ("whole", "killed")]
        same = all(
            len({(s / name).read_bytes() for s in states}) == 1 for name in ("model.ctr", "metrics.jsonl")
        )
        final, status = ctr.load(states[1] / "model.ctr"), json.loads((states[1] / "status.json").read_text())
        withheld = _withheld(states[1], [first, second], broken)
        retrained = ctr.load(_trained(live[-RETRAINING_ROWS:], folder / "third.ctr"))
        ours, theirs = (_regret(model, log[-NEXT_ROWS:]) for model in (final, retrained))
    fates = ("rows", "skipped", "pending", "waiting", "late_impressions")
    accounted = sum(status[name] for name in fates) + int(withheld.sum())
    is_wrong = _within(live, SHIFTED) | _within(live, LEAKING)
    is_sound = ~(is_wrong | _within(live, DEAD_SLICE) | _within(live, FADING))
    worst = max(served, key=lambda each: each.regret)
    rows = [
        ("Events", f"{status['events']:,}"),
        ("Kills", killed),
        ("Model and reports equal the unbroken run's, byte for byte", "yes" if same else "NO"),
        ("Impressions that came too late to be joined", f"{status['late_impressions']:,}"),
        ("Other impressions, less those learned, skipped, withheld or still open", f"{size - accounted:,}"),
        (
            "Shifted or leaking rows that were learned",
            f"{(is_wrong & ~withheld).sum():,} of {is_wrong.sum():,}",
        ),
        ("Sound rows that were withheld, and kept on disk", f"{(withheld & is_sound).sum():,}"),
        (
            "Served model's loss above the best possible: median, worst",
            f"{np.median([each.regret for each in served]):.1%}, {worst.regret:.1%}",
        ),
        (
            "At that worst: how far the log had come, and the frozen model's loss above the best possible",
            f"{worst.share_of_log:.1%}, {worst.frozen_regret:.1%}",
        ),
        (
            f"Final model's loss against a retrain on the last {RETRAINING_ROWS:,} rows",
            f"{(1 + ours) / (1 + theirs) - 1:+.2%}",
        ),
    ]
    return (
        "Nine days of synthetic impressions and delayed clicks, with drift and a daily swing of the odds by "
        "a factor of four. Losses are expected ones, on the next 4,000 sound rows.\n\n"
        f"{table(('', 'Result'), rows)}\n\n"
        "The worst loss against the frozen model's, from each event until the next.\n\n"
        f"{_by_stretch(served)}"
    )


def _by_stretch(served: list[Served]) -> str:
    def worst(models: list[Served]) -> str:
        return f"{max(each.against_frozen for each in models):+.1%}" if models else ""

    rows = []
    for name, (start, stop) in zip(STRETCHES, pairwise([*STRETCHES.values(), np.inf]), strict=True):
        within = [each for each in served if start <= each.share_of_log < stop]
        published = [each for each in within if each.is_new]
        rows.append((name, len(published), worst(published), worst([e for e in within if e.is_holding])))
    return table(("Event", "Publications", "When published", "While a hold kept it"), rows)


def _world(simulation: Simulation) -> pd.DataFrame:
    log, random = frame(simulation), np.random.default_rng(0)
    is_new = (log.index > NEW_PUBLISHER * len(log)) & (random.random(len(log)) < 0.6)
    swing = np.log(2) * np.sin(log.index * 2 * np.pi / simulation.rows_per_day)
    truth = expit(logit(log.true_probability) + swing - 2.3 * is_new)
    clicks = (random.random(len(log)) < truth).astype(int)
    log["timestamp"] = pd.to_datetime(log.timestamp).dt.tz_localize(None)
    return log.assign(site=log.site.where(~is_new, "newcomer"), true_probability=truth, click=clicks)


def _within(rows: pd.DataFrame, shares: tuple[float, float]) -> np.ndarray:
    return (rows.index >= shares[0] * len(rows)) & (rows.index < shares[1] * len(rows))


def _broken(live: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with the labels and columns that the feed gives them."""
    faded = 0.9 * (live.index / len(live) - FADING[0]) / (FADING[1] - FADING[0])
    is_lost = _within(live, FADING) & (np.random.default_rng(2).random(len(live)) < faded)
    is_lost |= _within(live, DEAD_SLICE) & (live.device == live.device.value_counts().index[1])
    click = live.click.where(~_within(live, SHIFTED), np.roll(live.click, 1)).where(~is_lost, 0)
    depth = live.scroll_depth.where(~_within(live, LEAKING), np.where(live.click, 1.0, live.scroll_depth / 2))
    return live.assign(click=click, scroll_depth=depth).drop(columns="true_probability")


def _events(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the impressions and the clicks, in the order in which the feed delivers them."""
    random = np.random.default_rng(1)
    shown = rows.drop(columns="click").assign(event="impression")
    delay = pd.to_timedelta(random.exponential(120, len(rows)).clip(max=1500).round(), "s")
    clicks = rows[["id"]].assign(timestamp=rows.timestamp + delay, event="click")[rows.click == 1]
    events = pd.concat([shown, clicks])

    def during(stretch: tuple[float, float]) -> np.ndarray:
        return _within(rows, stretch)[events.index]

    time = events.timestamp
    is_click = events.event == "click"
    arrival = time + pd.to_timedelta(25 * (is_click & during(LAGGING)).to_numpy(), "min")
    arrival = arrival.mask(is_click & during(CLICKS_FIRST), time.dt.floor("h"))
    arrival = arrival.mask((random.random(len(events)) < 0.5) & during(TWO_SERVERS), time.dt.ceil("h"))
    again = events.assign(arrival=time.dt.ceil("10min"))[during(REPEATED)]
    events = pd.concat([events.assign(arrival=arrival), again])
    return events.sort_values(["arrival", "timestamp"], ignore_index=True).drop(columns="arrival")


def _trained(rows: pd.DataFrame, path: Path) -> Path:
    spec = {"members": ["gbdt", "ftrl", "fm", "ffm"], "bags": 1}
    ctr.save(ctr.train(rows.drop(columns="true_probability"), spec, label="click"), path)
    return path


def _regret(model: ctr.Model, rows: pd.DataFrame) -> float:
    truth = rows.true_probability.to_numpy()
    own, best = (
        -(truth * np.log(p) + (1 - truth) * np.log1p(-p)).sum() for p in (model.predict(rows), truth)
    )
    return own / best - 1


def _stream(model: Path, folder: Path, state: str, checkpoint_rows: int | None) -> None:
    settings = StreamSettings(window="30m", adopt=True, checkpoint_rows=checkpoint_rows)
    stream(model, folder / "events.csv", folder / state, settings, threads=1)


def _start(*arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "lightgbm"])
    process = context.Process(target=_stream, args=arguments)
    process.start()
    return process


def _unbroken(model: Path, folder: Path, log: pd.DataFrame, checkpoint_rows: int) -> list[Served]:
    """Stream to the end, and score what is served after each checkpoint on the rows of `log` that follow."""
    served = []
    frozen = ctr.load(model)
    publish = Publisher.publish

    def measured(publisher: Publisher, candidate: ctr.Model, pipeline: Pipeline) -> bool:
        is_new = publish(publisher, candidate, pipeline)
        status = pipeline.status()
        at = status["impressions"] - status["duplicate_impressions"]
        regrets = (
            _regret(each, log[at:][:NEXT_ROWS]) for each in (ctr.load(folder / "whole/model.ctr"), frozen)
        )
        is_holding = bool(status["holding"] or publisher.verdict.objection)
        served.append(Served(at / (len(log) - NEXT_ROWS), is_new, is_holding, *regrets))
        return is_new

    with patch.object(Publisher, "publish", measured):
        _stream(model, folder, "whole", checkpoint_rows)
    return served[1:]  # The first is the frozen model itself.


def _killed(model: Path, folder: Path, done: int, events: int, kills: int) -> int:
    """Stream to the end, with a kill a moment after evenly spaced places. Return the number of kills."""
    random, state, step = np.random.default_rng(done), folder / "killed", events // (kills + 3)

    def status() -> dict[str, int]:
        path = state / "status.json"
        return json.loads(path.read_text()) if path.exists() else {"events": 0}

    places = range(done + step, done + (kills + 1) * step, step)
    for place in places:
        process = _start(model, folder, "killed", step // 2)
        while status()["events"] < place and process.is_alive():
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.08))
        process.kill()
        process.join()
        if process.exitcode != -9:
            raise RuntimeError(f"the stream ended by itself, with status {process.exitcode}")
        if (state / "withheld").exists():  # a hand-over forgets the old model's holds
            shutil.copytree(
                state / "withheld", state.with_name(f"withheld by {model.name}"), dirs_exist_ok=True
            )
        ctr.load(state / "model.ctr")  # A kill must leave a whole model.
    _start(model, folder, "killed", None).join()
    return len(places)


def _withheld(state: Path, models: list[Path], rows: pd.DataFrame) -> np.ndarray:
    """Marks the rows that the guard kept on disk."""
    found = np.zeros(len(rows), bool)
    for path in models:
        files = Withheld(state.with_name(f"withheld by {path.name}"))
        if kept := list(files.read(each.name for each in files.folder.glob("*.npz"))):
            hashes = row_hashes(Rows.concat(list(ctr.load(path).read(rows))))
            found |= np.isin(hashes, row_hashes(Rows.concat(kept)))
    return found
