"""Training speed on synthetic Criteo-shaped rows, beside Vowpal Wabbit, libffm and xLearn."""

import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit
from sklearn.metrics import log_loss

from benchmarks import peers
from benchmarks.harness import evaluate, isolated, measure, megabytes, run_ctr, scratch, simulated, table
from benchmarks.peers import Tokens
from ctr._core.jit import fast_kernel
from ctr._core.simd import prefetch, splat16, total
from ctr.dataset.rows import Array, Batch
from ctr.members import Layout
from ctr.members.factors import FFM, FM, FactorSettings
from ctr.members.ftrl import FTRL, FTRLSettings
from ctr.members.learner import Learner
from ctr.model.spec import Spec
from ctr.simulate import Simulation, chunks, frame

FILE_ROWS, EPOCH_ROWS, TEST_ROWS = (4_000_000, 16_000_000), 400_000, 100_000
FIELDS = 39
RARE = 3  # values seen fewer times share one token a field
# xLearn aborts without USER.
_on_one_thread = partial(isolated, env={"OMP_NUM_THREADS": "1", "USER": "bench"})


def run(quick: bool) -> str:
    file_rows, epoch_rows, test_rows = (
        ((50_000,), 10_000, 5_000) if quick else (FILE_ROWS, EPOCH_ROWS, TEST_ROWS)
    )
    test = Simulation(test_rows, seed=1, shape="criteo")
    truth = frame(replace(test, truth=True))
    tokens = _tokens(Simulation(epoch_rows, shape="criteo"), replace(test, seed=2), test)
    return "\n\n".join(
        [
            f"Synthetic Criteo-shaped rows. Log loss is on {test_rows:,} other rows, where the best possible "
            f"is {log_loss(truth.click, truth.true_probability):.4f} and the base rate scores "
            f"{log_loss(truth.click, np.full(test_rows, truth.click.mean())):.4f}.",
            _file_to_model(file_rows, test, truth.click),
            _epochs(*tokens),
            _limits(tokens[0]),
        ]
    )


def _file_to_model(sizes: tuple[int, ...], test: Simulation, labels: pd.Series) -> str:
    rows = [row for size in sizes for row in _one_pass(Simulation(size, shape="criteo"), test, labels)]
    header = ("", "Rows", "Seconds", "CPU seconds", "Rows a second", "Ratio", "Peak memory", "Log loss")
    return (
        "### Text file to FTRL model\n\nOne pass, whole process. We read raw CSV; "
        "Vowpal Wabbit reads its own format, with the numbers already binned.\n\n"
    ) + table(header, rows)


def _one_pass(train: Simulation, test: Simulation, labels: pd.Series) -> list[tuple[str, ...]]:
    with scratch() as folder:
        options = ("--label", "click", "--members", "ftrl", "--epochs", 1, "-o", folder / "model.ctr")
        run_ctr("train", simulated(test), *options)  # compiles the kernels
        ours = run_ctr("train", simulated(train), *options)
        our_loss = evaluate(folder / "model.ctr", simulated(test))["log_loss"]

        text, test_text, model, scores = (folder / name for name in ("train", "test", "model", "scores"))
        peers.write_vowpal_wabbit(chunks(train), text)
        peers.write_vowpal_wabbit(chunks(test), test_text)
        vw = partial(measure, sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic")
        theirs = vw("-d", text, "-f", model, *peers.VOWPAL_WABBIT)
        vw("-d", test_text, "-i", model, "-t", "-p", scores)
        their_loss = log_loss(labels, expit(np.loadtxt(scores)))
    return [
        (name, f"{train.rows:,}", f"{used.wall:.1f}", f"{used.cpu:.1f}", f"{train.rows / used.wall:,.0f}",
         f"{theirs.wall / used.wall:.2f}", megabytes(used.peak_memory), f"{loss:.4f}")
        for name, used, loss in (("ctr", ours, our_loss), ("Vowpal Wabbit", theirs, their_loss))
    ]  # fmt: skip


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


def _epochs(train: Tokens, validation: Tokens, test: Tokens) -> str:
    rows, count = [], len(train.label)
    for kind, factors, peer, run_peer in (
        (FFM, peers.LIBFFM["k"], "libffm", _libffm),
        (FM, peers.XLEARN["k"], "xLearn", _xlearn),
    ):
        ours, our_loss = _our_epoch(kind, factors, train, validation, test)
        with scratch() as folder:
            theirs, their_loss = run_peer(train, test, folder)
        rows.append(
            (f"{kind.__name__}, k={factors}", peer, f"{count / ours:,.0f}", f"{count / theirs:,.0f}",
             f"{theirs / ours:.2f}", f"{our_loss:.4f}", f"{their_loss:.4f}")
        )  # fmt: skip
    header = ("", "Peer", "Our rows a second", "Peer's", "Ratio", "Our log loss", "Peer's")
    return (
        f"### An epoch on one thread\n\nBoth sides get the same {count:,} rows of {FIELDS} tokens, from "
        f"{len(train.field_of_slot):,} distinct ones. Times are CPU time without loading: a peer's is the "
        "difference between one epoch and several. Settings and epochs were chosen on validation rows.\n\n"
    ) + table(header, rows, text_columns=2)


def _libffm(train: Tokens, test: Tokens, folder: Path) -> tuple[float, float]:
    seconds = _peer_epoch(peers.fit_libffm, train, folder, peers.LIBFFM_EPOCHS)
    _, scoring = _on_one_thread(peers.fit_libffm, train, folder, peers.LIBFFM_EPOCHS, test)
    return seconds, peers.libffm_loss(scoring.stdout)


def _xlearn(train: Tokens, test: Tokens, folder: Path) -> tuple[float, float]:
    seconds = _peer_epoch(peers.fit_xlearn, train, folder, peers.XLEARN_EPOCHS)
    return seconds, log_loss(test.label, _on_one_thread(peers.predict_xlearn, test, folder)[0])


def _peer_epoch(fit: Callable[..., float], train: Tokens, folder: Path, epochs: int) -> float:
    first, every = (_on_one_thread(fit, train, folder, passes)[0] for passes in (1, epochs))
    return (every - first) / (epochs - 1)


def _our_epoch(
    kind: type[Learner], factors: int, train: Tokens, validation: Tokens, test: Tokens
) -> tuple[float, float]:
    """The median seconds of an epoch, and the test loss at the settings and epoch that validate best."""
    batch, seconds, losses = _batch(train), [], []
    usual = replace(getattr(Spec(), kind.__name__.lower()), factors=factors, linear_step=0.03)
    for step, l2 in product((usual.step / 2, usual.step), (usual.l2 / 8, usual.l2)):
        learner = kind(replace(usual, step=step, l2=l2), _layout(train), seed=0)
        for _ in range(3):
            seconds.append(_seconds(partial(learner.learn, batch), repeat=1))
            losses.append([log_loss(t.label, expit(learner.predict(_batch(t)))) for t in (validation, test)])
    return float(np.median(seconds)), min(losses)[1]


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
