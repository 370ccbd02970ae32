"""Draw the README's figure from a simulated link.

python docs/picture.py
"""

from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import unsmear as us

OUTPUT_PATH = Path(__file__).with_suffix(".png")

link = us.channels.FIRChannel("pam4", [0.15, 0.6, 1, 0.75, 0.4, 0.2, 0.1], snr_db=15, sps=2)
samples, tx_symbols = link.simulate(500_000, seed=1)
result = us.equalize(samples, reference=tx_symbols, sps=2, train=20_000)

figure = Figure(figsize=(11, 3.2), dpi=100, layout="constrained")
input_axes, output_axes, llr_axes = figure.subplots(1, 3)
us.plot.eye(result, input_axes, equalized=False)
us.plot.eye(result, output_axes)
us.plot.calibration(result, llr_axes)
figure.savefig(OUTPUT_PATH)
# A 64-color palette reduces the file size.
Image.open(OUTPUT_PATH).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(OUTPUT_PATH, optimize=True)
print(result)
