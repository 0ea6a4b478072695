"""Analyses of any network or recording. They return labelled datasets, and each has a plot."""

from ratesim.analyses.dynamics.branches import fixed_point_branch
from ratesim.analyses.dynamics.equilibria import (
    fixed_points,
    inhibition_stabilization,
    jacobian,
    stability,
)
from ratesim.analyses.dynamics.lyapunov import lyapunov_exponent
from ratesim.analyses.dynamics.plane import phase_plane
from ratesim.analyses.dynamics.plots import (
    plot_branch,
    plot_eigenvalues,
    plot_lyapunov,
    plot_phase_plane,
)
from ratesim.analyses.dynamics.slow import slow_points
from ratesim.analyses.ei.cancelling import cancellation
from ratesim.analyses.ei.drives import drive
from ratesim.analyses.ei.measures import balance, ei_correlation, energy
from ratesim.analyses.ei.plots import (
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
from ratesim.analyses.ei.roles import drive_roles, median_roles
from ratesim.analyses.ei.sending import sent, sent_map
from ratesim.analyses.fields.association import (
    alignment,
    association_field,
    axis_profile,
    field_vectors,
    summarize_ratios,
    zone_means,
    zones,
)
from ratesim.analyses.fields.context import detectability, facilitation, patch_response
from ratesim.analyses.fields.gabor import fit_gabors
from ratesim.analyses.fields.interaction import around_peaks, interaction_maps, merge_maps
from ratesim.analyses.fields.plots import plot_association_field, plot_mosaic, plot_ratios
from ratesim.analyses.fields.similarity import add_noise, ssim
from ratesim.analyses.lesions.effects import dose_response, lesion_map, lesion_study
from ratesim.analyses.lesions.plots import plot_dose_response, plot_lesion_map, plot_lesion_study
from ratesim.analyses.signals.connectivity import fcd, functional_connectivity
from ratesim.analyses.signals.spectra import spectrum
from ratesim.analyses.statistics import bootstrap_interval, mean_interval, paired_test, welch_test

__all__ = [
    "add_noise",
    "alignment",
    "around_peaks",
    "association_field",
    "axis_profile",
    "balance",
    "bootstrap_interval",
    "cancellation",
    "detectability",
    "dose_response",
    "drive",
    "drive_roles",
    "ei_correlation",
    "energy",
    "facilitation",
    "fcd",
    "field_vectors",
    "fit_gabors",
    "fixed_point_branch",
    "fixed_points",
    "functional_connectivity",
    "inhibition_stabilization",
    "interaction_maps",
    "jacobian",
    "lesion_map",
    "lesion_study",
    "lyapunov_exponent",
    "mean_interval",
    "median_roles",
    "merge_maps",
    "paired_test",
    "patch_response",
    "phase_plane",
    "plot_association_field",
    "plot_balance",
    "plot_branch",
    "plot_dose_response",
    "plot_drive",
    "plot_drive_roles",
    "plot_ei_correlation",
    "plot_eigenvalues",
    "plot_energy",
    "plot_lesion_map",
    "plot_lesion_study",
    "plot_lyapunov",
    "plot_mean_interval",
    "plot_median_roles",
    "plot_mosaic",
    "plot_phase_plane",
    "plot_ratios",
    "plot_sent",
    "plot_sent_map",
    "sent",
    "sent_map",
    "slow_points",
    "spectrum",
    "ssim",
    "stability",
    "summarize_ratios",
    "welch_test",
    "zone_means",
    "zones",
]
