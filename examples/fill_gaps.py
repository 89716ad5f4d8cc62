"""Fill the gaps in the weekly CO2 record from Mauna Loa, and find its trend.

python examples/fill_gaps.py [picture.png]

It needs matplotlib, and statsmodels, which ships the measurements of C. D. Keeling and T. P. Whorf
(Scripps Institution of Oceanography).
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import lsops


def main(path: str = "out/fill_gaps.png") -> None:
    record = co2.load().data["co2"]  # NaN for each week without a measurement
    weeks, measured = record.index.to_numpy(), record.to_numpy()
    filled = lsops.whittaker(measured, 100, order=3)
    trend = lsops.whittaker(measured, 1e6)

    # To see how well it fills, hide four weeks of every twenty.
    hidden = np.arange(len(measured)) % 20 // 4 == 2
    guessed = lsops.whittaker(measured, 100, order=3, weights=~hidden)
    error = np.sqrt(np.nanmean((guessed - measured)[hidden] ** 2))
    print(f"filled {np.isnan(measured).sum()} of {len(measured)} weeks")
    print(f"root mean square error on hidden weeks: {error:.2f} ppm")

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, early = figure.subplots(), weeks < np.datetime64("1967")
    gaps = np.where(np.isnan(measured), filled, np.nan)
    axes.plot(weeks[early], measured[early], ".", color="0.6", markersize=3, label="measured")
    axes.plot(weeks[early], filled[early], linewidth=1, label="order 3, sigma 100")
    axes.plot(weeks[early], gaps[early], ".", color="C3", markersize=4, label="filled in")
    axes.plot(weeks[early], trend[early], "k--", linewidth=1, label="order 2, sigma 1e6")
    axes.set(ylabel="CO2 at Mauna Loa, ppm")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"picture: {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
