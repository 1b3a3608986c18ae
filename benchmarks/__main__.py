"""Run benchmarks and print their tables as Markdown."""

import argparse
import os
import platform
import sys
import time
import traceback
from importlib import import_module

from llvmlite import binding

from ctr._core.threads import default_threads

NAMES = (
    "accuracy", "effort", "regressions", "invariance", "nightly", "online", "corrections", "conversions",
    "conversion_streams", "ablation", "speed", "leaves", "scale", "counts", "sparse_accuracy",
    "sparse_readers", "text_readers", "evaluation", "streaming", "soak", "feeds", "serving", "ranking",
    "calls", "interfaces", "estimators", "cluster", "off_policy", "choosing",
)  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="tiny inputs: shows that they run, and no more")
    parser.add_argument("--huge", action="store_true", help="add 45 million rows to scale (an 11 GB file)")
    options = parser.parse_args()
    for name in set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {name!r}; there are {', '.join(NAMES)}")

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    print(
        f"{platform.system()} on {binding.get_host_cpu_name()} with {_vector_bits()}-bit vectors, "
        f"{default_threads()} cores, {memory:.0f} GB, "
        f"Python {platform.python_version()}." + " Quick run: these figures mean little." * options.quick
    )
    failed = [name for name in options.names or NAMES if not _show(name, options.quick, options.huge)]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _vector_bits() -> int:
    features = binding.get_host_cpu_features()
    return 512 if features.get("avx512f") else 256 if features.get("avx2") else 128


def _show(name: str, quick: bool, huge: bool) -> bool:
    started = time.perf_counter()
    try:
        run = import_module(f"benchmarks.{name}").run
        text = run(quick, huge) if name == "scale" else run(quick)
    except Exception:  # one missing peer should not cost the other tables
        traceback.print_exc()
        return False
    print(f"\n## {name.replace('_', ' ').capitalize()}\n\n{text}", flush=True)
    print(f"({name} took {time.perf_counter() - started:.0f} s)", file=sys.stderr)
    return True


if __name__ == "__main__":
    sys.exit(main())
