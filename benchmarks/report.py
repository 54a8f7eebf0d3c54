"""The GPU benchmark's results as a Markdown table and as a chart."""

from pathlib import Path

from workloads import STAND_IN_TARGETS, WORKLOADS

DIRECTIONS = {"forward": 1, "backward": 2.5}  # with their shares of the forward pass's FLOPs


def _cells(row: dict, show) -> str:
    return " / ".join(show(row[direction], direction) for direction in DIRECTIONS if direction in row)


def _is_peer(contestant: str) -> bool:
    return not contestant.startswith("pliant")


def _ratio(entries: dict, against=_is_peer) -> float | None:
    """pliant's speed over that of the fastest of some contestants."""
    times = [entry["ms"] for contestant, entry in entries.items() if against(contestant)]
    return min(times) / entries["pliant"]["ms"] if times and "pliant" in entries else None


def _card(results: dict) -> str:
    return results["card"] + (f" standing in for {results['stand_in']}" if results.get("stand_in") else "")


def _verdict(name: str, entries: dict, direction: str, stands_in: bool) -> str:
    """Returns pliant's speed over a peer's, with a dagger if that misses its target."""
    peer, target = None, dict(zip(DIRECTIONS, WORKLOADS[name].targets, strict=False))[direction]
    if stands_in:
        peer, target = STAND_IN_TARGETS.get(name, (None, 0))
    ratio = _ratio(entries, (lambda contestant: contestant == peer) if peer else _is_peer)
    if ratio is None:
        return ""
    return f"{ratio:.2f}{'' if round(ratio, 2) >= target else '†'}{f' ({peer})' if peer else ''}"


def _line(name: str, row: dict, contestants: list[str], stands_in: bool) -> list[str]:
    def of(contestant, show):
        if contestant not in row.get("forward", {}):
            return "fails" if contestant in row["failures"] else ""
        return _cells(
            row, lambda found, direction: show(found[contestant], direction) if contestant in found else "fails"
        )

    return [
        name,
        *(of(contestant, lambda entry, _: f"{entry['ms']:.3g}") for contestant in contestants),
        of("pliant", lambda entry, direction: f"{row['flops'] * DIRECTIONS[direction] / entry['ms'] / 1e9:.0f}"),
        of("pliant", lambda entry, _: f"{entry['mib']:.0f}"),
        _cells(row, lambda entries, direction: _verdict(name, entries, direction, stands_in)),
    ]


def table(results: dict) -> str:
    rows, stands_in = results["rows"], bool(results.get("stand_in"))
    contestants = list(dict.fromkeys(name for row in rows.values() for name in row.get("forward", ())))
    ratios = "over named or fastest peer" if stands_in else "over fastest peer"
    header = ["ms, forward / backward", *contestants, "TFLOP/s", "peak MiB", ratios]
    lines = [header, ["---"] * len(header), *(_line(name, row, contestants, stands_in) for name, row in rows.items())]
    notes = [f"{name}, {who}: {why}" for name, row in rows.items() for who, why in row["failures"].items()]
    title = f"{_card(results)}, torch {results['torch']}, {results['dtype']}. † marks a missed target."
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def draw_chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rivals = {
        "over compiled FlexAttention": lambda contestant: contestant in ("flex", "flex-tuned"),
        "over the fastest peer": _is_peer,
    }
    rows = {name: row for name, row in results["rows"].items() if _ratio(row.get("forward", {}))}
    figure = Figure(figsize=(10, 1.5 + 0.28 * len(rows)), layout="constrained")
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), DIRECTIONS, strict=True):
        for offset, (label, against) in zip((-0.2, 0.2), rivals.items(), strict=True):
            ratios = [_ratio(row.get(direction, {}), against) or 0 for row in rows.values()]
            bars = axes.barh([i + offset for i in range(len(ratios))], [min(x, 4) for x in ratios], 0.4, label=label)
            axes.bar_label(bars, [f"{x:.2f}" if x else "" for x in ratios], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=direction, xlim=(0, 4.5), xlabel="pliant's speed (bars end at 4)")
        axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"{_card(results)}, {results['dtype']}")
    figure.savefig(path, dpi=110)
