#!/usr/bin/env python3
"""Searches large random programs for those that primfuse runs slowly.

    cliffs.py --seeds 0..300 --device cuda --jobs 14 [--rival inductor] [--dynamic] [--json FILE] [--seconds N]
    cliffs.py --seeds 7,12,40..50 --device cpu
    cliffs.py --seeds 0..300 --counts
    cliffs.py --show 7 --device cuda

Each program is checked against float64 and timed against eager and the floor, by the rules of compare.py. Workers
compile side by side, and take turns to check and time. On the CPU they divide the cores between them.
With --counts nothing runs: the GPU's programs are ranked by what the simulator counts.
Exits 1 if a program fails or is wrong.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import workers
from workers import Row

PROBLEMS = ("skipped", "failed", "wrong")
OF_EAGER = 0.9
"""No program should be slower than this."""
OF_FLOOR = 0.75
"""Nine in ten of those that need one pass over their data should reach this."""


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        first, _, end = part.partition("..")
        seeds += range(int(first), int(end or int(first) + 1))
    return seeds


def prepare_trials(device: str, jobs: int, rival: str | None, dynamic: bool, turns: workers.Turns) -> workers.Task:
    # Only the workers pay for importing PyTorch.
    from trial import Trials

    return Trials(device, jobs, rival, dynamic, turns)


def prepare_counts(_: workers.Turns) -> workers.Task:
    from counts import count_seed

    return count_seed


def rate(rows: dict[int, Row]) -> dict[int, Row]:
    """Adds the ratios to the rows that were timed, and returns those."""
    timed = {seed: row for seed, row in rows.items() if "turn" in row}
    bandwidth = statistics.median({row["bandwidth"] for row in timed.values()} or {0})
    for row in timed.values():
        row.update(of_eager=row["eager"] / row["primfuse"], of_floor=row["bytes"] / bandwidth / row["primfuse"])
        if "rival" in row:
            row["of_rival"] = row["rival"] / row["primfuse"]
    return timed


def print_worst(heading: str, rows: dict[int, Row], figure: str, count: int) -> None:
    print(f"\n{heading}\n  seed  eager us   ours us of eager of rival  floor kernels")
    for seed, row in sorted(rows.items(), key=lambda item: item[1][figure])[:count]:
        left = f" [PyTorch ran {', '.join(row['fallbacks'])}]" if row["fallbacks"] else ""
        rival = f"{row['of_rival']:.2f}x" if "of_rival" in row else "-"
        print(
            f"{seed:6} {row['eager'] * 1e6:9.0f} {row['primfuse'] * 1e6:9.0f} {row['of_eager']:7.2f}x {rival:>8}"
            f" {row['of_floor']:6.0%} {row['kernels']:7}  {row['title']}{left}"
        )


def print_problems(rows: dict[int, Row]) -> None:
    print()
    for problem in PROBLEMS:
        if seeds := sorted(seed for seed, row in rows.items() if problem in row):
            print(f"{len(seeds)} {problem}: {','.join(map(str, seeds))}")


def summarize_counts(rows: dict[int, Row], worst: int) -> None:
    counted = {seed: row for seed, row in rows.items() if row.get("launches")}
    for heading, one_pass in (("that need more than one pass", False), ("that need one pass", True)):
        print(f"\nCostliest of those {heading}, with the counts of the costliest launch")
        print("  seed  floor launches  moved requested idle lanes conflicts instructions")
        chosen = [(seed, row) for seed, row in counted.items() if row["one_pass"] == one_pass]
        for seed, row in sorted(chosen, key=lambda item: item[1]["of_floor"])[:worst]:
            launch = row["launches"][row["costliest"]]
            print(
                f"{seed:6} {row['of_floor']:6.0%} {len(row['launches']):8} {launch['moved']:6.1f}"
                f" {launch['requested']:9.1f} {launch['idle_lanes']:10.0%} {launch['conflicts']:9.0%}"
                f" {launch['instructions']:12.0f}  {row['title']}"
            )
    print_problems(rows)
    shares = [row["of_floor"] for row in counted.values() if row["one_pass"]]
    print(f"{len(shares)} need one pass: {sum(s >= OF_FLOOR for s in shares)} may reach {OF_FLOOR:.0%} of the floor")


def summarize_times(rows: dict[int, Row], worst: int) -> None:
    timed = rate(rows)
    one_pass = {seed: row for seed, row in timed.items() if row["one_pass"]}
    rivalled = {seed: row for seed, row in timed.items() if "of_rival" in row}
    print_worst("Slowest against eager", timed, "of_eager", worst)
    if rivalled:
        print_worst("Slowest against the rival", rivalled, "of_rival", worst)
    print_worst("Furthest from the floor, of those that need one pass", one_pass, "of_floor", worst)
    print_problems(rows)
    for other, compared in (("eager", timed), ("rival", rivalled)):
        if speeds := [row[f"of_{other}"] for row in compared.values()]:
            print(
                f"{len(speeds)} programs: {statistics.geometric_mean(speeds):.2f}x {other},"
                f" at worst {min(speeds):.2f}x; {sum(speed < OF_EAGER for speed in speeds)} under {OF_EAGER}x"
            )
    if one_pass:
        reached = sum(row["of_floor"] >= OF_FLOOR for row in one_pass.values())
        share = reached / len(one_pass)
        print(f"{len(one_pass)} need one pass: {reached} ({share:.0%}) reach {OF_FLOOR:.0%} of the floor")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=parse_seeds, default="0..20", help="A..B leaves out B")
    parser.add_argument("--show", type=parse_seeds, metavar="SEEDS", help="print these programs, and run nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--counts", action="store_true", help="rank by the simulator's counts, with no GPU")
    parser.add_argument("--rival", help="another back end to time, such as inductor")
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--worst", type=int, default=20, help="the length of each ranking")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.show:
        from plausible import generate

        print(*(generate(seed, options.device).script(options.device) for seed in options.show), sep="\n")
        return 0

    start = time.monotonic()
    seeds = itertools.takewhile(lambda _: time.monotonic() - start < options.seconds, options.seeds)
    rows: dict[int, Row] = {}
    trials = functools.partial(prepare_trials, options.device, options.jobs, options.rival, options.dynamic)
    for seed, row in workers.run(prepare_counts if options.counts else trials, seeds, options.jobs):
        rows[seed] = row
        for problem in row.keys() & PROBLEMS:
            print(f"{seed:6} {problem.upper()} {row.get('title', '')}: {row[problem][:200]!r}", flush=True)
        if options.json:
            rate(rows)
            options.json.write_text(json.dumps(rows))
    (summarize_counts if options.counts else summarize_times)(rows, options.worst)
    if turns := sum(row.get("turn", 0) for row in rows.values()):
        print(f"{time.monotonic() - start:.0f} s, of which {turns:.0f} s checking and timing")
    return int(any("failed" in row or "wrong" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
