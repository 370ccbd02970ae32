from matplotlib.figure import Figure

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.report.batch_plot import draw_bers

CAPTURES = {
    power: FIRChannel("pam4", [1, 0.4], snr_db=power + 25).simulate(4000, seed=-power) for power in (-12, -9, -1)
}


def compute_summary(power, **options):
    return us.equalize(CAPTURES[power][0], **{"reference": CAPTURES[power][1], "equalizer": "dfe", **options}).summary()


def test_measured_bounded_and_estimated_bers_have_distinct_markers():
    points = [(power, compute_summary(power)) for power in (-1, -9, -12)]
    draw_bers([*points, (-5, {"ber": None, "estimated_ber": 1e-6})], "power", ax := Figure().add_subplot())
    points_by_marker = {line.get_marker(): line.get_xydata().tolist() for line in ax.lines}
    assert points_by_marker["o"] == [[-12, points[2][1]["ber"]], [-9, points[1][1]["ber"]]]
    assert (points_by_marker["v"], points_by_marker["s"]) == ([[-1, points[0][1]["ber_interval"][1]]], [[-5, 1e-6]])
