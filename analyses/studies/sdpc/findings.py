"""From measurements to ratios, and from ratios to the paper's claims."""

import numpy as np
import xarray as xr

from ratesim import analyses
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.sdpc.measuring import MAP_VARIABLES

WITH_FEEDBACK = ["1", "2", "3", "4"]
SIGNIFICANT = 0.01

# For k = 1 to 4, relative to k = 0, as read from the paper's figures.
PUBLISHED = {
    "end-zone activity": [1.16, 1.22, 1.25, 1.27],
    "side-zone activity": [0.96, 0.97, 0.98, 0.99],
    "centre activity": [0.75, 0.73, 0.72, 0.71],
    "end-zone co-linearity": [1.14, 1.15, 1.17, 1.15],
    "side-zone co-linearity": [1.37, 1.46, 1.50, 1.54],
}
# On STL-10 at deviation 5, for k = 0 to 4.
PUBLISHED_SSIM = {1: [0.031, 0.043, 0.047, 0.050, 0.053], 2: [0.035, 0.042, 0.045, 0.047, 0.050]}
_ZONE_NAMES = {"end": "end-zone", "side": "side-zone", "centre": "centre"}


def pooled(measured: xr.Dataset, *subsets: str) -> xr.Dataset:
    """The interaction maps of these subsets of the images together."""
    return analyses.merge_maps(measured[MAP_VARIABLES].sel(subset=s, drop=True) for s in subsets)


def ratios(maps: xr.Dataset) -> xr.DataArray:
    """Every ``measure`` of each centre atom, in each condition, relative to k = 0."""
    measures = {}
    single, field = (analyses.association_field(maps, angles=a) for a in ("single", "doubled"))
    means = analyses.zone_means(xr.concat([single.magnitude, field.magnitude], "angles"))
    for suffix, some in zip(("", ", doubled angles"), means, strict=True):
        for zone, name in _ZONE_NAMES.items():
            measures[f"{name} activity{suffix}"] = some.sel(zone=zone, drop=True)
    index = analyses.alignment(field)["index"]
    for geometry, title in (("colinear", "co-linearity"), ("cocircular", "co-circularity")):
        for zone in ("end", "side"):
            chosen = index.sel(geometry=geometry, zone=zone, drop=True)
            measures[f"{_ZONE_NAMES[zone]} {title}"] = chosen
    return relative(xr.Dataset(measures).to_dataarray("measure"))


def relative(values: xr.DataArray) -> xr.DataArray:
    """`values` with feedback and with its lesion, over those at k = 0."""
    return values.drop_sel(condition="0").sortby("condition") / values.sel(condition="0", drop=True)


def dictionary_claims(gabors: xr.Dataset, measured: xr.Dataset) -> list[Claim]:
    """What layer 1 has learnt, and whether the atoms are used."""
    oriented = int(gabors.oriented.sum())
    silent = {f"layer {n}": float((measured[f"use{n}"].max("image") == 0).mean()) for n in (1, 2)}
    return [
        Claim(
            "oriented-atoms",
            "At least 40 of layer 1's 64 atoms are oriented (Gabor fit with R² of 0.6 or more, "
            "and orientation selectivity of 0.5 or more).",
            51,
            oriented,
            oriented >= 40,
            "The authors chose theirs by eye.",
        ),
        Claim(
            "silent-atoms",
            "In each layer, a share of under 0.05 of the atoms is silent on all test images.",
            None,
            silent,
            max(silent.values()) < 0.05,
        ),
    ]


def field_claims(per_centre: xr.DataArray) -> list[Claim]:
    """The poster's claims on interaction maps, and one on the lesion. Values are for k = 1..4."""
    summary = analyses.summarize_ratios(per_centre.sel(condition=WITH_FEEDBACK))

    def claim(id: str, measure: str, text: str, low: float = 0, high: float = np.inf) -> Claim:
        medians, p = (summary[name].sel(measure=measure).values for name in ("median", "p"))
        holds = low <= medians[0] <= high and p[0] < SIGNIFICANT
        text += f" at k = 1, with p < {SIGNIFICANT}."
        note = f"Ratios to k = 0, for k = 1 to 4. At k = 1, p = {p[0]:.2g}."
        return Claim(id, text, PUBLISHED.get(measure), medians, holds, note)

    raises, lowers = "Feedback raises", "Feedback lowers"
    circular = summary.sel(
        condition="1", measure=[f"{z}-zone co-circularity" for z in ("end", "side")]
    )
    end_zone = per_centre.sel(measure="end-zone activity")
    kept = analyses.summarize_ratios(end_zone.sel(condition="lesion") / end_zone.sel(condition="1"))
    return [
        claim("end-zone", "end-zone activity", f"{raises} end-zone activity to 1.10 or more", 1.10),
        claim("side-zone", "side-zone activity", f"{lowers} side-zone activity", high=1),
        claim("centre", "centre activity", f"{lowers} the centre to 0.85 or less", high=0.85),
        claim(
            "end-zone-doubled",
            "end-zone activity, doubled angles",
            "With doubled angles too, feedback raises end-zone activity to 1.10 or more",
            1.10,
        ),
        claim("colinearity-end", "end-zone co-linearity", f"{raises} end-zone co-linearity", 1),
        claim("colinearity-side", "side-zone co-linearity", f"{raises} side-zone co-linearity", 1),
        Claim(
            "cocircularity",
            f"Feedback changes co-circularity in neither zone at k = 1 (p >= {SIGNIFICANT}).",
            "about 1, not significant",
            dict(zip(("end", "side"), circular["median"].values, strict=True)),
            bool(((circular.p >= SIGNIFICANT) & circular["median"].notnull()).all()),
            "p = {:.2g} in the end-zone, and {:.2g} in the side-zone.".format(*circular.p.values),
        ),
        Claim(
            "lesion",
            "Cutting the feedback onto layer 1 at k = 1 lowers end-zone activity, with "
            f"p < {SIGNIFICANT}.",
            None,
            {
                "intact": end_zone.sel(condition="1").median(),
                "lesioned": end_zone.sel(condition="lesion").median(),
            },
            bool(kept["median"] < 1 and kept.p < SIGNIFICANT),
            f"Both are relative to k = 0, and p = {float(kept.p):.2g}. The rise that survives the "
            "lesion comes from the cost k/2 |g|², not from layer 2's prediction.",
        ),
    ]


def tolerance_claim(measured: xr.Dataset, tol: float, rechecked: int) -> Claim:
    """That the results do not rest on stopping early."""
    loose, tight = (ratios(pooled(measured, s)).sel(condition="1") for s in ("loose", "tight"))
    # Atom by atom: two separate medians jump whenever rounding changes which atom is in the middle.
    change = abs((loose / tight).median("centre") - 1)
    return Claim(
        "tolerance",
        "At k = 1, where the claims are judged, no ratio of the median atom moves by a share of "
        "0.03 or more when the tolerance is ten times tighter.",
        None,
        change.max(),
        bool((change < 0.03).all()),
        f"{tol:g} against {tol / 10:g} (a tenth of each at k = 0), on the first {rechecked} "
        f"images. The largest change is in {change.fillna(0).idxmax().item()}.",
    )


def control_claims(measured: xr.Dataset, tol: float, rechecked: int) -> list[Claim]:
    """That the results rest neither on stopping early nor on black bars, where that is measured."""
    claims = [tolerance_claim(measured, tol, rechecked)] if rechecked else []
    if measured.barred.any() and not measured.barred.all():
        clear = {claim.id: claim for claim in field_claims(ratios(pooled(measured, "clear")))}
        core = [clear[id] for id in ("end-zone", "centre", "colinearity-end", "colinearity-side")]
        claims.append(
            Claim(
                "black-bars",
                "The claims on the end-zone, the centre and co-linearity hold without the images "
                "that have black bars.",
                None,
                {claim.id: claim.measured[0] for claim in (*core, clear["side-zone"])},
                all(claim.holds for claim in core),
                f"At k = 1, on {int((~measured.barred).sum())} of {measured.barred.size} images.",
            )
        )
    return claims


def denoising_claims(name: str, title: str, scores: xr.Dataset) -> list[Claim]:
    """That feedback denoises, and that the result is better than the noisy image."""
    medians = scores.ssim.median("image")
    gains = (medians.drop_sel(k=0) / medians.sel(k=0, drop=True)).sel(noise=slice(2, None))
    claims = []
    for layer, published in PUBLISHED_SSIM.items():
        own = medians.sel(layer=layer, noise=slice(2, None))
        claims.append(
            Claim(
                f"denoising-{name}-layer{layer}",
                f"On {title}, every feedback strength raises layer {layer}'s median SSIM at every "
                "deviation of 2 and more.",
                np.round(np.divide(published[1:], published[0]), 2) if name == "natural" else None,
                gains.sel(layer=layer, noise=5),
                (own.drop_sel(k=0) > own.sel(k=0, drop=True)).all(),
                "Ratios to k = 0 at deviation 5, for k = 1 to 4. The smallest at any of these "
                f"deviations is {float(gains.sel(layer=layer).min()):.3f}.",
            )
        )
    lesioned = scores.lesion_ssim.median("image").sel(noise=5)
    without, intact = medians.sel(layer=1, noise=5, k=[0, 1])
    claims.append(
        Claim(
            f"denoising-{name}-lesion",
            f"On {title}, at deviation 5 and k = 1, cutting the feedback onto layer 1 lowers that "
            "layer's median SSIM by over 2%.",
            None,
            {"k = 0": without, "intact": intact, "lesioned": lesioned},
            lesioned < 0.98 * intact,
        )
    )
    noisiest = {f"layer {n}": medians.sel(layer=n, k=1, noise=5) for n in (1, 2)}
    baseline = scores.noisy_ssim.sel(noise=5).median()
    paper = {"layer 1": PUBLISHED_SSIM[1][1], "layer 2": PUBLISHED_SSIM[2][1], "noisy": 0.018}
    claims.append(
        Claim(
            f"denoising-{name}-baseline",
            f"On {title}, at deviation 5 and k = 1, both layers' images have a higher SSIM than "
            "the noisy image.",
            paper if name == "natural" else None,
            noisiest | {"noisy": baseline},
            min(noisiest.values()) > baseline,
            "The paper preprocessed differently here, so only ratios are comparable.",
        )
    )
    return claims
