"""A stream that is left alone through ordinary bad days, and killed again and again. Synthetic events."""

import json
import multiprocessing
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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

TRAINING_ROWS, RETRAINING_ROWS, NEXT_ROWS = 20_000, 60_000, 4000
# As shares of the log.
NEW_PUBLISHER, SHIFTED, LAGGING, HAND_OVER, LEAKING = 0.15, (0.3, 0.34), (0.4, 0.5), 0.6, (0.75, 0.79)


def run(quick: bool) -> str:
    size, kills = (200_000, 6) if quick else (1_800_000, 200)
    log = _world(Simulation(TRAINING_ROWS + size + NEXT_ROWS, drift=0.1, truth=True, rows_per_day=size // 9))
    live, first_part = log[TRAINING_ROWS:-NEXT_ROWS].reset_index(drop=True), int(HAND_OVER * size)
    with scratch() as folder:
        first = _trained(log[:TRAINING_ROWS], folder / "first.ctr")
        second = _trained(live[first_part - RETRAINING_ROWS : first_part], folder / "second.ctr")
        broken, is_broken = _broken(live)
        events, losses = _events(broken), []
        cut = int(np.flatnonzero(events.id == live.id[first_part])[0])
        for model, part, share in ((first, events[:cut], HAND_OVER), (second, events[cut:], 1 - HAND_OVER)):
            with open(folder / "events.csv", "a") as file:
                part.to_csv(file, index=False, header=model == first)
            frozen = ctr.load(model)
            whole = _start(model, folder, "whole", None)
            for served, status in _killed(model, folder, part.index[0], len(part), round(share * kills)):
                at = status["impressions"]
                following = log[TRAINING_ROWS + at :][:NEXT_ROWS]
                regrets = (_regret(served, following), _regret(frozen, following))
                losses.append((*regrets, at / size, bool(status["holding"])))
            whole.join()
        states = [folder / name for name in ("whole", "killed")]
        same = all(
            len({(s / name).read_bytes() for s in states}) == 1 for name in ("model.ctr", "metrics.jsonl")
        )
        final, status = ctr.load(states[1] / "model.ctr"), json.loads((states[1] / "status.json").read_text())
        withheld = _withheld(states[1], [first, second], broken)
        retrained = ctr.load(_trained(live[-RETRAINING_ROWS:], folder / "third.ctr"))
        ours, theirs = (_regret(model, log[-NEXT_ROWS:]) for model in (final, retrained))
    accounted = sum(status[name] for name in ("rows", "skipped", "pending", "waiting")) + int(withheld.sum())
    regrets, frozen_regrets, shares, holding = np.transpose(losses)
    against_frozen = (1 + regrets) / (1 + frozen_regrets) - 1
    worst = regrets.argmax()
    rows = [
        ("Events", f"{status['events']:,}"),
        ("Kills", len(losses)),
        ("Model and reports equal the unbroken run's, byte for byte", "yes" if same else "NO"),
        ("Impressions, less those learned, skipped, withheld or still open", f"{size - accounted:,}"),
        ("Broken rows that were learned", f"{(is_broken & ~withheld).sum():,} of {is_broken.sum():,}"),
        ("Sound rows that were withheld, and kept on disk", f"{(withheld & ~is_broken).sum():,}"),
        (
            "Served model's loss above the best possible, after each kill: median, worst",
            f"{np.median(regrets):.1%}, {regrets[worst]:.1%}",
        ),
        (
            "At that worst: how far the log had come, and the frozen model's loss above the best possible",
            f"{shares[worst]:.1%}, {frozen_regrets[worst]:.1%}",
        ),
        (
            "Served model's loss against the frozen one's, after each kill: worst outside a hold, and in one",
            ", ".join(f"{against_frozen[holding == held].max():+.2%}" for held in np.unique(holding)),
        ),
        (
            f"Final model's loss against a retrain on the last {RETRAINING_ROWS:,} rows",
            f"{(1 + ours) / (1 + theirs) - 1:+.2%}",
        ),
    ]
    return (
        "Nine days of synthetic impressions and delayed clicks, with drift and a daily swing of the odds by "
        "a factor of four. A rarely clicked publisher takes 60% of the traffic; labels are shifted by a row "
        "for 4% of the log; clicks lag by 25 minutes; a retrained model is adopted; and a column is filled "
        "after the click for another 4%. Losses are expected ones, on the next 4,000 sound rows.\n\n"
    ) + table(("", "Result"), rows)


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


def _broken(live: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    is_shifted, is_leaking = _within(live, SHIFTED), _within(live, LEAKING)
    click = live.click.where(~is_shifted, np.roll(live.click, 1))
    depth = live.scroll_depth.where(~is_leaking, np.where(live.click, 1.0, live.scroll_depth / 2))
    return live.assign(click=click, scroll_depth=depth).drop(
        columns="true_probability"
    ), is_shifted | is_leaking


def _events(rows: pd.DataFrame) -> pd.DataFrame:
    shown = rows.drop(columns="click").assign(event="impression", arrival=rows.timestamp)
    delay = pd.to_timedelta(np.random.default_rng(1).exponential(120, len(rows)).clip(max=1500).round(), "s")
    lag = pd.to_timedelta(np.where(_within(rows, LAGGING), 25, 0), "min")
    clicks = rows[["id"]].assign(
        timestamp=rows.timestamp + delay, event="click", arrival=rows.timestamp + delay + lag
    )
    events = pd.concat([shown, clicks[rows.click == 1]]).sort_values(
        "arrival", kind="stable", ignore_index=True
    )
    return events.drop(columns="arrival")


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


def _killed(
    model: Path, folder: Path, done: int, events: int, kills: int
) -> Iterator[tuple[ctr.Model, dict]]:
    """Stream to the end, with a kill a moment after evenly spaced places. Yields what is then being served,
    and the stream's status."""
    random, state, step = np.random.default_rng(done), folder / "killed", events // (kills + 3)

    def status() -> dict[str, int]:
        path = state / "status.json"
        return json.loads(path.read_text()) if path.exists() else {"events": 0}

    for place in range(done + step, done + (kills + 1) * step, step):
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
        yield ctr.load(state / "model.ctr"), status()
    _start(model, folder, "killed", None).join()


def _withheld(state: Path, models: list[Path], rows: pd.DataFrame) -> np.ndarray:
    """Marks the rows that the guard kept on disk."""
    found = np.zeros(len(rows), bool)
    for path in models:
        files = Withheld(state.with_name(f"withheld by {path.name}"))
        if kept := list(files.read(each.name for each in files.folder.glob("*.npz"))):
            hashes = row_hashes(Rows.concat(list(ctr.load(path).read(rows))))
            found |= np.isin(hashes, row_hashes(Rows.concat(kept)))
    return found
