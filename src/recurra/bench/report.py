"""Running heats, and saying how they went."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from recurra.bench import race
from recurra.bench.peak import bandwidth, peak
from recurra.bench.suites import Heat

Result = dict[str, Any]
_OURS = ("recurra", "float32")


def measure(heat: Heat, threads: int, rounds: int, seconds: float) -> Result:
    """Times are in seconds. `noise` is how far recurra's time is from that of a copy of itself."""
    contestants, errors, wrong = [], [], []
    for contestant in heat.contestants:
        try:
            errors.append(race.error(contestant, heat.expected, heat.tolerance))
            contestants.append(contestant)
        except ArithmeticError as error:
            if contestant.library in _OURS:
                raise
            wrong.append(str(error))
    copy = dataclasses.replace(contestants[0], library="copy")
    size, sweeps = heat.reading
    limits = [peak(threads)] * bool(heat.operations) + ([bandwidth(threads, size)] if size else [])
    times = race.race([*contestants, copy, *(each for each, _ in limits)], rounds, seconds)
    rates = {each.library: work / times.pop() for each, work in reversed(limits)}
    copy_time = times.pop()
    libraries: dict[str, Result] = {}
    for index in sorted(range(len(times)), key=times.__getitem__):
        contestant = contestants[index]
        if contestant.library not in libraries:
            libraries[contestant.library] = {
                "time": times[index],
                "variant": contestant.variant,
                "error": errors[index],
            }
            if heat.paced:
                libraries[contestant.library]["paced"] = race.paced(contestant, 40 * rounds)
    ours = libraries["recurra"]["time"]
    rivals = [name for name in libraries if name != "recurra"]
    fastest = next(iter([name for name in rivals if name not in _OURS] or rivals), None)
    return {
        "row": heat.name,
        "libraries": libraries,
        "fastest_peer": fastest,
        "wrong_peers": wrong,
        "ratio": libraries[fastest]["time"] / ours if fastest else None,
        "peak_gflops": rates.get("peak", 0) / 1e9,
        "share_of_peak": heat.operations / ours / rates.get("peak", 1),
        "share_of_bandwidth": size * sweeps / ours / rates.get("bandwidth", 1),
        "noise": abs(copy_time / times[0] - 1),
    }


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def heading(name_width: int) -> str:
    columns = f"{'recurra':>10} {'ratio':>7} {'of peak':>8} {'of read':>8} {'noise':>6} {'error':>8}"
    return f"{'row':<{name_width}} {columns}  peers"


def line(result: Result, name_width: int) -> str:
    ours = result["libraries"]["recurra"]
    shares = [
        f"{result[name]:.0%}" if result[name] else "-" for name in ("share_of_peak", "share_of_bandwidth")
    ]
    share = f"{shares[0]:>8} {shares[1]:>8} {result['noise']:>6.0%} {ours['error']:>8.1e}"
    peers = ", ".join(f"{k} {duration(v['time'])}" for k, v in result["libraries"].items() if k != "recurra")
    ratio = f"{result['ratio']:.2f}x" if result["ratio"] else "-"
    start = f"{result['row']:<{name_width}} {duration(ours['time']):>10} {ratio:>7}"
    return "; ".join([f"{start} {share}  {peers or 'no peer'}", *result["wrong_peers"]])


def geometric_mean(results: Sequence[Result]) -> float | None:
    ratios = [result["ratio"] for result in results if result["ratio"]]
    return statistics.geometric_mean(ratios) if ratios else None


def worst_first(results: Sequence[Result], shown: int = 15) -> Iterator[str]:
    """For random problems: the lowest ratios, as commands, and each suite's mean."""
    timed = sorted((result for result in results if result["ratio"]), key=lambda result: result["ratio"])
    yield ""
    for result in timed[:shown]:
        yield "{ratio:>6.2f}x {fastest_peer:<12} --suite {suite} {row}".format_map(result)
    for suite in sorted({result["suite"] for result in timed}):
        own = [result for result in timed if result["suite"] == suite]
        yield f"{suite}: {geometric_mean(own):.2f}x on {len(own)}"
    yield f"{sum(result['ratio'] >= 0.95 for result in timed)} of {len(timed)} are at 0.95x or better"


def summary(results: Sequence[Result]) -> Iterator[str]:
    if mean := geometric_mean(results):
        worst = min((result for result in results if result["ratio"]), key=lambda result: result["ratio"])
        yield f"\ngeometric mean {mean:.2f}x the fastest peer; lowest {worst['ratio']:.2f}x ({worst['row']})"
    for library in dict.fromkeys(
        name for result in results for name in result["libraries"] if name != "recurra"
    ):
        timings = [result["libraries"] for result in results if library in result["libraries"]]
        ratios = [each[library]["time"] / each["recurra"]["time"] for each in timings]
        mean = statistics.geometric_mean(ratios)
        yield f"  {mean:.2f}x {library}, on {len(ratios)} row(s); lowest {min(ratios):.2f}x"
    if peaks := [result["peak_gflops"] for result in results if result["peak_gflops"]]:
        yield f"multiply-add peak {statistics.median(peaks):.0f} GFLOP/s"
    for result in results:
        for library, timing in result["libraries"].items():
            if "paced" in timing:
                figures = ", ".join(f"{name} {duration(value)}" for name, value in timing["paced"].items())
                yield f"{result['row']} every 10 ms, {library}: {figures}"
