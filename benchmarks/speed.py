"""Whole jobs on synthetic Criteo-shaped rows, beside Vowpal Wabbit, libffm and CatBoost; and the kernels."""

import shutil
import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit
from sklearn.metrics import log_loss

import ctr
from benchmarks import peers
from benchmarks.accuracy import DATASETS, trained
from benchmarks.harness import (
    Usage,
    datasets,
    in_turns,
    isolated,
    measure,
    megabytes,
    run_ctr,
    scratch,
    simulated,
    table,
)
from benchmarks.peers import Tokens
from ctr._core.jit import fast_kernel
from ctr._core.simd import prefetch, splat16, total
from ctr.dataset.rows import Array, Batch
from ctr.members import Layout
from ctr.members.factors import FFM, FM, FactorSettings
from ctr.members.ftrl import FTRL, FTRLSettings
from ctr.simulate import Simulation, chunks, frame

FIELDS, EPOCHS = 39, 10
VALID, TEST = 1, 2  # places in a list of logs, after the training log
RARE = 3  # values seen fewer times share one token a field
Line = tuple[str, ...]


def run(quick: bool) -> str:
    sizes, runs = ((50_000, 10_000, 5_000), 1) if quick else ((4_000_000, 400_000, 1_000_000), 3)
    for_ftrl, for_ffm = (Simulation(rows, shape="criteo") for rows in sizes[:2])
    test = Simulation(sizes[2], seed=1, shape="criteo")
    valid = replace(test, rows=test.rows // 5, seed=2)
    truth = frame(replace(test, truth=True))[["click", "true_probability"]]
    with scratch() as folder:
        lines = _ftrl(for_ftrl, test, truth.click, folder, runs)
        lines += _ffm([for_ffm, valid, test], folder, runs)
        lines += _stack_scoring(folder, quick, runs)
    header = ("Job", "Peer", "ctr, s", "Peer, s", "Ratio", "Our memory", "Peer's", "Our log loss", "Peer's")
    return "\n\n".join(
        [
            f"Whole processes, from file to file: the median of {runs} runs, turn about. We read raw CSV; "
            "Vowpal Wabbit and libffm read their own formats, prepared beforehand. The best possible log "
            f"loss is {log_loss(truth.click, truth.true_probability):.4f}. FFM's losses are from each side's "
            "best epoch on validation rows.",
            table(header, lines, text_columns=2),
            _limits(_tokens(for_ffm)[0]),
            _explaining(for_ffm.rows // 4),
        ]
    )


def _line(job: str, peer: str, used: list[Usage], *losses: float) -> Line:
    ours, theirs = used
    times = (f"{figure:.1f}" for figure in (ours.wall, theirs.wall, theirs.wall / ours.wall))
    shown = [f"{loss:.4f}" for loss in losses] or ["", ""]
    return job, peer, *times, megabytes(ours.peak_memory), megabytes(theirs.peak_memory), *shown


def _ftrl(train: Simulation, test: Simulation, labels: pd.Series, folder: Path, runs: int) -> list[Line]:
    model, scores, text, test_text, their_model, their_scores = (folder / name for name in "abcdef")
    peers.write_vowpal_wabbit(chunks(train), text)
    peers.write_vowpal_wabbit(chunks(test), test_text)
    options = ("--label", "click", "--members", "ftrl", "--epochs", 1, "-o", model)
    vw = partial(measure, sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic")
    training = in_turns(
        runs,
        partial(run_ctr, "train", simulated(train), *options),
        partial(vw, "-d", text, "-f", their_model, *peers.VOWPAL_WABBIT),
    )
    scoring = in_turns(
        runs,
        partial(run_ctr, "predict", model, simulated(test), "-o", scores),
        partial(vw, "-d", test_text, "-i", their_model, "-t", "-p", their_scores),
    )
    losses = log_loss(labels, pd.read_csv(scores)), log_loss(labels, expit(np.loadtxt(their_scores)))
    return [
        _line(f"Train FTRL on {train.rows:,} rows", "Vowpal Wabbit", training, *losses),
        _line(f"Score {test.rows:,} rows with it", "`vw -t`", scoring),
    ]


def _ffm(logs: list[Simulation], folder: Path, runs: int) -> list[Line]:
    """`logs` are for training, validation and the test. The losses are those of each side's best epoch."""
    if not shutil.which("ffm-train"):
        print("FFM is skipped: put libffm's ffm-train and ffm-predict on the PATH.", file=sys.stderr)
        return []
    model, scores, their_model = (folder / name for name in "ghi")
    tokens = _tokens(*logs)
    texts = [folder / f"{name}.ffm" for name in ("train", "valid", "test")]
    for own, path in zip(tokens, texts, strict=True):
        own.write_libffm(path)

    def train_ours(epochs: int) -> Usage:
        options = ("--label", "click", "--members", "ffm", "--epochs", epochs, "--threads", 1)
        return run_ctr("train", simulated(logs[0]), *options, "-o", model)

    def train_theirs(epochs: int) -> Usage:
        # It keeps its binary form of the text in the folder that it runs in; the first run makes that.
        return measure("env", "-C", folder, "ffm-train", *peers.LIBFFM, "-t", epochs, texts[0], their_model)

    def score_ours(log: int) -> Usage:
        return run_ctr("predict", model, simulated(logs[log]), "--threads", 1, "-o", scores)

    def score_theirs(log: int) -> Usage:
        return measure("ffm-predict", texts[log], their_model, scores)

    def best_loss(train: Callable[[int], Usage], score: Callable[[int], Usage], header_lines: int) -> float:
        """Add epochs until the validation loss rises, and return the test loss from before that."""

        def loss(log: int) -> float:
            score(log)
            return log_loss(tokens[log].label, np.loadtxt(scores, skiprows=header_lines))

        best = (np.inf, np.nan)
        for epochs in range(1, EPOCHS + 1):
            train(epochs)
            if (validation_loss := loss(VALID)) >= best[0]:
                break
            best = (validation_loss, loss(TEST))
        return best[1]

    losses = best_loss(train_ours, score_ours, 1), best_loss(train_theirs, score_theirs, 0)
    training = in_turns(runs, partial(train_ours, EPOCHS), partial(train_theirs, EPOCHS))
    scoring = in_turns(runs, partial(score_ours, TEST), partial(score_theirs, TEST))
    job = f"Train FFM on {logs[0].rows:,} rows, {EPOCHS} epochs, one thread"
    return [
        _line(job, "libffm", training, *losses),
        _line(f"Score {logs[TEST].rows:,} rows with it, one thread", "`ffm-predict`", scoring),
    ]


def _stack_scoring(folder: Path, quick: bool, runs: int) -> list[Line]:
    if (root := datasets()) is None:
        return []
    criteo = next(dataset for dataset in DATASETS if dataset.name == "criteo")
    both, rows = trained(criteo, root / criteo.name, quick), folder / "repeated.csv"
    header, *lines = (root / criteo.name / "test.csv").read_text().splitlines(keepends=True)
    rows.write_text("".join([header, *(lines := lines * (1 if quick else 20))]))
    scoring = in_turns(
        runs,
        partial(run_ctr, "predict", both.model, rows, "-o", folder / "scores"),
        lambda: isolated(peers.predict_catboost, criteo, both.their_model, rows)[1],
    )
    return [
        _line(f"Score {len(lines):,} rows of the criteo sample with the default model", "CatBoost", scoring)
    ]


def _explaining(rows: int) -> str:
    log = simulated(Simulation(rows, shape="criteo"))
    model = ctr.train(log, {"search": False}, label="click")
    predicting, explaining = (
        _seconds(partial(call, log, threads=1)) for call in (model.predict, model.explain)
    )
    return (
        f"Explaining {rows:,} rows with the default members takes {explaining / predicting:.1f} times as "
        "long as predicting them."
    )


def _tokens(*logs: Simulation) -> list[Tokens]:
    """Each log as tokens, by the vocabulary of the first."""
    rows = pa.concat_tables(chunk for log in logs for chunk in chunks(log))
    slots, sizes = [], []
    for column in rows.drop_columns("click").columns:
        code = peers.binned(column).combine_chunks().dictionary_encode("encode").indices.to_numpy()
        common = np.bincount(code[: logs[0].rows], minlength=code.max() + 1) >= RARE
        slots.append(sum(sizes) + (np.cumsum(common) * common)[code].astype(np.int32))
        sizes.append(1 + int(common.sum()))
    field_of_slot = np.repeat(np.arange(FIELDS, dtype=np.int32), sizes)
    cuts = np.cumsum([log.rows for log in logs[:-1]])
    labels = np.split(rows["click"].to_numpy().astype(np.float32), cuts)
    parts = zip(np.split(np.column_stack(slots), cuts), labels, strict=True)
    return [Tokens(slot, label, field_of_slot) for slot, label in parts]


def _batch(tokens: Tokens) -> Batch:
    slot = tokens.slot.ravel()
    offsets = np.arange(0, len(slot) + 1, FIELDS)
    return Batch(
        offsets, tokens.field_of_slot[slot], slot, np.ones(len(slot), np.float32), tokens.label, width=FIELDS
    )


def _layout(tokens: Tokens) -> Layout:
    return Layout(slots=len(tokens.field_of_slot), fields=FIELDS)


def _limits(train: Tokens) -> str:
    batch, layout, rows = _batch(train), _layout(train), []
    rounds, stream = 5_000_000, np.ones(1 << 26, np.float32)
    flops = rounds * 8 * 16 * 2 / _seconds(partial(_multiply_add, rounds, 0.5))
    bandwidth = 2 * stream.nbytes / _seconds(partial(np.negative, stream, stream))
    # The last figure counts the floating-point operations for one token, in the kernel's source.
    for name, learner, operations in (
        ("FTRL", FTRL(FTRLSettings(), layout), 18),
        ("FM, k=16", FM(FactorSettings(factors=16), layout), 13 * 16 + 14),
        ("FFM, k=4", FFM(FactorSettings(factors=4), layout), 8 * 4 * FIELDS + 14),
    ):
        taken = _seconds(partial(learner.learn, batch), repeat=2)
        memory = sum(_seconds(partial(_touch, weights, batch.slot)) for weights in learner.tables.values())
        arithmetic = operations * len(batch.slot) / flops
        nanoseconds = (f"{1e9 * seconds / len(batch):,.0f}" for seconds in (taken, memory, arithmetic))
        rows.append((name, *nanoseconds, f"{taken / max(memory, arithmetic):.1f}"))
    header = ("Kernel", "Learning, ns a row", "Memory limit", "Arithmetic limit", "Times the higher limit")
    return (
        f"### Distance from the machine's limits\n\nOne core moves {bandwidth / 1e9:.0f} GB/s in sequence "
        f"(read plus write) and does {flops / 1e9:.0f} GFLOP/s in float32. The memory limit is the time to "
        "fetch and dirty the same table rows in the same order, with prefetching and no learning. The "
        "arithmetic limit is the kernel's operations at the peak rate.\n\n"
    ) + table(header, rows)


def _seconds(work: Callable[[], object], repeat: int = 3) -> float:
    """The least CPU time of a few calls, which leaves out compiling."""
    return min(timeit.repeat(work, timer=process_time, number=1, repeat=repeat))


@fast_kernel
def _touch(weights: Array, slot: Array) -> None:
    """Rewrite one number in each cache line of each token's row."""
    width, ahead = weights.shape[1], 39
    for at in range(len(slot) - ahead):
        for lane in range(0, width, 16):
            prefetch(weights, np.int64(slot[at + ahead]) * width + lane)
            weights[np.uint32(slot[at]), np.uint32(lane)] *= np.float32(-1)


@fast_kernel
def _multiply_add(rounds: int, x: float) -> float:
    """Eight independent chains, enough to hide the latency of a multiply-add."""
    v = splat16(x)
    a, b, c, d = splat16(1), splat16(2), splat16(3), splat16(4)
    e, f, g, h = splat16(5), splat16(6), splat16(7), splat16(8)
    for _ in range(rounds):
        a, b, c, d = a * v + v, b * v + v, c * v + v, d * v + v
        e, f, g, h = e * v + v, f * v + v, g * v + v, h * v + v
    return total(a + b + c + d + e + f + g + h)
