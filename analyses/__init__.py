"""Analyses of any network or recording. They return labelled datasets, and each has a plot."""

from ratesim.analyses.ei import balance, drive, ei_correlation, energy
from ratesim.analyses.ei_plots import (
    plot_balance,
    plot_drive,
    plot_drive_roles,
    plot_ei_correlation,
    plot_energy,
    plot_mean_interval,
    plot_median_roles,
    plot_sent,
    plot_sent_map,
)
from ratesim.analyses.lesion_plots import plot_dose_response, plot_lesion_map, plot_lesion_study
from ratesim.analyses.lesions import dose_response, lesion_map, lesion_study
from ratesim.analyses.roles import drive_roles, median_roles
from ratesim.analyses.sending import sent, sent_map
from ratesim.analyses.statistics import bootstrap_interval, mean_interval, paired_test, welch_test

__all__ = [
    "balance",
    "bootstrap_interval",
    "dose_response",
    "drive",
    "drive_roles",
    "ei_correlation",
    "energy",
    "lesion_map",
    "lesion_study",
    "mean_interval",
    "median_roles",
    "paired_test",
    "plot_balance",
    "plot_dose_response",
    "plot_drive",
    "plot_drive_roles",
    "plot_ei_correlation",
    "plot_energy",
    "plot_lesion_map",
    "plot_lesion_study",
    "plot_mean_interval",
    "plot_median_roles",
    "plot_sent",
    "plot_sent_map",
    "sent",
    "sent_map",
    "welch_test",
]
