"""The `recurra` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import metadata
from os.path import isfile
from typing import Any

from recurra.bench import catalogue, draws, plot, report
from recurra.descriptors import checks
from recurra.jit import cache, targets
from recurra.runtime import machine

_DEFAULT_SUITES = {"cpu": "numpy", "cuda": "cuda"}  # by device


def facts() -> dict[str, str]:
    sizes = [entry.stat().st_size for entry in cache.entries()]
    return {
        "version": metadata.version("recurra"),
        "cpu": f"{targets.host_cpu()}, {machine.cache_bytes() >> 10} KiB of L2 cache a core",
        "target": f"{targets.current().name} (this machine runs {', '.join(targets.available())})",
        "threads": str(machine.get_num_threads()),
        "cache": f"{cache.directory() or 'none'} ({len(sizes)} kernels, {sum(sizes) >> 10} KiB)",
    }


def _info(_: argparse.Namespace) -> None:
    for name, value in facts().items():
        print(f"{name:<8} {value}")


def _bench_model(options: argparse.Namespace) -> None:
    from recurra.bench import onnx_files

    if len(options.rows) > 1 or options.suite or options.random or options.plot or options.device != "cpu":
        raise ValueError(
            "a model comes with other rows, a suite, a device, --random or --plot; expected it alone"
        )
    threads = machine.get_num_threads()
    result = onnx_files.measure(
        options.rows[0], options.shape, options.inputs, threads, options.rounds, options.seconds
    )
    print(*onnx_files.lines(result), sep="\n", file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({"machine": facts(), **result}, indent=2))


def _explain(options: argparse.Namespace) -> None:
    from recurra.bench import onnx_files

    threads = options.threads or machine.get_num_threads()
    print(onnx_files.explain(options.model, options.shape, options.inputs, threads, options.take))


def _bench(options: argparse.Namespace) -> None:
    if options.threads:
        machine.set_num_threads(options.threads)
    names = {row.name for suite in catalogue.SUITES.values() for row in suite.rows}
    if any(text.lower().endswith(".onnx") or (text not in names and isfile(text)) for text in options.rows):
        return _bench_model(options)
    if options.shape or options.inputs:
        raise ValueError("--shape or --inputs is given; expected an ONNX file too")
    if options.plot:
        plot.check_installed()
    chosen = [(name, catalogue.SUITES[name], row) for name, row in _problems(options)]
    threads, width = machine.get_num_threads(), max(len(row.name) for *_, row in chosen)
    table = sys.stderr if options.json else sys.stdout
    print(" " * 8 + report.heading(width), file=table)
    results = []
    for number, (name, suite, row) in enumerate(chosen, 1):
        heat = suite.heat()(row, threads)
        print(f"{number:>3}/{len(chosen):<3} ", end="", file=table, flush=True)
        results.append({"suite": name} | report.measure(heat, threads, options.rounds, options.seconds))
        print(report.line(results[-1], width), file=table, flush=True)
    print(
        *report.worst_first(results) if options.random else (), *report.summary(results), sep="\n", file=table
    )
    if options.json:
        whole = {"machine": facts(), "rows": results, "geometric_mean": report.geometric_mean(results)}
        print(json.dumps(whole, indent=2))
    if options.plot:
        subject = "random problems" if options.random else chosen[0][1].summary.partition(";")[0]
        plot.draw(results, f"{subject}: {targets.host_cpu()}, {threads} thread(s)", options.plot)


def _problems(options: argparse.Namespace) -> list[tuple[str, Any]]:
    """Each one's suite, and its row."""
    if options.random:
        if options.rows or options.suite or options.device != "cpu":
            raise ValueError("--random comes with rows, a suite or a device; expected it to choose them")
        drawn = draws.problems(options.random, options.seed)
        return [(name, catalogue.SUITES[name].parse(text)) for name, text in drawn]
    name = checks.choice("the suite", options.suite or _DEFAULT_SUITES[options.device], catalogue.SUITES)
    suite = catalogue.SUITES[name]
    return [(name, row) for row in [suite.parse(text) for text in options.rows] or suite.rows]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _add_input_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--shape", action="append", default=[], metavar="NAME=SIZES",
        help="for an ONNX file: an input's shape, as in x=1x3x224x224, or an axis's size, as in frames=600",
    )  # fmt: skip
    command.add_argument("--inputs", metavar="FILE.npz", help="for an ONNX file: its inputs, by name")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="recurra")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the CPU, target, threads and kernel cache").set_defaults(run=_info)
    bench = commands.add_parser("bench", help="time recurra beside the libraries that are installed")
    bench.set_defaults(run=_bench)
    bench.add_argument(
        "rows", nargs="*", metavar="ROW",
        help="a row's name, a shape such as lstm,input=64,hidden=128,steps=50,batch=8, or an ONNX file "
        "(default: all rows)",
    )  # fmt: skip
    suites_help = "; ".join(f"{name}: {suite.summary}" for name, suite in catalogue.SUITES.items())
    bench.add_argument(
        "--suite", choices=catalogue.SUITES, help=f"{suites_help.replace('%', '%%')} (default: numpy)"
    )
    bench.add_argument(
        "--device", choices=_DEFAULT_SUITES, default="cpu", help="cuda makes cuda the default suite"
    )
    _add_input_options(bench)
    bench.add_argument("--random", type=_positive, metavar="N", help="draw N problems, and list the worst")
    bench.add_argument("--seed", type=int, default=0, help="for --random (default 0)")
    bench.add_argument("--plot", metavar="FILE.png", help="also draw the times as a chart")
    bench.add_argument("--threads", type=_positive, help="the most threads that any contestant may use")
    bench.add_argument("--rounds", type=_positive, default=5, help="turns for each contestant (default 5)")
    bench.add_argument("--seconds", type=float, default=0.05, help="the length of a turn (default 0.05)")
    bench.add_argument(
        "--json", action="store_true", help="print JSON; the table then goes to standard error"
    )
    explain = commands.add_parser("explain", help="show which nodes of an ONNX file recurra runs, and why")
    explain.set_defaults(run=_explain)
    explain.add_argument("model", metavar="FILE.onnx")
    _add_input_options(explain)
    explain.add_argument("--take", choices=("auto", "all"), default="auto", help="as for the session")
    explain.add_argument("--threads", type=_positive, help="the most threads that either side may use")
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except ModuleNotFoundError as error:
        parser.exit(2, f"recurra: {error}{': install the `bench` extra' * bool(error.name)}\n")
    except (ValueError, ArithmeticError, OSError) as error:
        parser.exit(2, f"recurra: {error}\n")
