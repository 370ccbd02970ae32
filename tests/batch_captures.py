"""Simulated captures for the batch tests, and their expected results."""

import csv
import io

import unsmear as us
from unsmear.channels import FIRChannel

CAPTURES = {
    power: FIRChannel("pam4", [1, 0.4], snr_db=power + 25).simulate(4000, seed=-power) for power in (-12, -9, -1)
}


COMMON_OPTIONS = ["--reference", "{file}:tx", "--equalizer", "dfe"]


def compute_summary(power, **options):
    return us.equalize(CAPTURES[power][0], **{"reference": CAPTURES[power][1], "equalizer": "dfe", **options}).summary()


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))
