"""Draws latency against rate."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from dpmesh._simulator.replay import Result

Curves = Mapping[str, Sequence[Result]]  # by policy


def draw(rows: Mapping[str, Curves], share: float, path: Path) -> None:
    """One row of three panels for each title."""
    figure = Figure(figsize=(12, 0.4 + 2.8 * len(rows)), layout="constrained")
    figure.suptitle("Sim engines: timing is modelled, not measured", fontsize="medium")
    panels = figure.subplots(len(rows), 3, squeeze=False)
    for (title, curves), (met, first, later) in zip(rows.items(), panels, strict=True):
        for policy, results in curves.items():
            rates = [result.rate_rps for result in results]
            met.plot(rates, [100 * result.within_target for result in results], ".-", label=policy)
            first.plot(rates, [result.first_token_p99_s for result in results], ".-")
            later.plot(rates, [1000 * result.token_p99_s for result in results], ".-")
        met.axhline(100 * share, color="grey", linestyle=":")
        met.set_title(title, loc="left", parse_math=False)
        met.legend()
        for panel, label in (met, "within the SLO, %"), (first, "p99 TTFT, s"), (later, "p99 TPOT, ms"):
            panel.set(xlabel="requests a second", ylabel=label)
            panel.grid(alpha=0.3)
        first.set_ylim(bottom=0)
        later.set_ylim(bottom=0)
    figure.savefig(path, dpi=80)
