"""Effects of context: the response to a patch, its facilitation, and a path's detectability."""

import numpy as np
import xarray as xr
from scipy import optimize, stats

from ratesim import RatesimError
from ratesim.analyses.fields.angles import angles_of, as_orientation
from ratesim.analyses.labelled import require_dims
from ratesim.analyses.statistics import require_confidence


def patch_response(
    activity: xr.DataArray,
    fits: xr.Dataset,
    patch: xr.Dataset,
    *,
    stride: int = 1,
    radius: float = 2.0,
    tuning: float = 30.0,
) -> xr.DataArray:
    """The summed activity of the units that are tuned to a patch, as an electrode would find them.

    Parameters
    ----------
    activity
        Over (channel, y, x) and any batch dimensions, from a convolution without padding.
    fits
        `fit_gabors` of its kernels. Only the ``oriented`` channels count.
    patch
        ``x``, ``y`` and ``orientation``, such as ``layout.isel(patch=0)``. Its dimensions are
        matched with the activity's by name.
    stride
        Of the convolution, in pixels.
    radius, tuning
        A unit counts if its receptive field's centre is within `radius` pixels of the patch, and
        its orientation within `tuning` degrees of the patch's.
    """
    require_dims(activity, ("channel", "y", "x"), "the activity")
    for given, names, what in (
        (fits, ("orientation", "oriented", "x0", "y0"), "`fits`"),
        (patch, ("x", "y", "orientation"), "`patch`"),
    ):
        if not isinstance(given, xr.Dataset) or not all(name in given for name in names):
            raise RatesimError(f"{what} must be a Dataset with {', '.join(names)}.")
    if activity.sizes["channel"] != fits.sizes["channel"]:
        raise RatesimError(
            f"The activity has {activity.sizes['channel']} channels, but there are "
            f"{fits.sizes['channel']} fits."
        )
    if not (stride > 0 and radius > 0 and tuning > 0):
        raise RatesimError("`stride`, `radius` and `tuning` must be positive.")
    patch = patch.rename(x="column", y="row")
    y, x = (stride * xr.DataArray(np.arange(activity.sizes[dim]), dims=dim) for dim in "yx")
    near = (x + fits.x0 - patch.column) ** 2 + (y + fits.y0 - patch.row) ** 2 <= radius**2
    offset = as_orientation(angles_of(fits, "orientation") - angles_of(patch, "orientation"))
    tuned = near & (abs(offset) <= tuning) & fits.oriented
    if (patch.column.notnull() & ~near.any(("channel", "y", "x"))).any():
        raise RatesimError("A patch lies near no receptive field. Check `stride` and `radius`.")
    activity, tuned = _aligned(activity, tuned)
    return xr.dot(activity, tuned, dim=("channel", "y", "x")).where(patch.column.notnull())


def facilitation(
    together: xr.DataArray, target: xr.DataArray, flankers: xr.DataArray | float = 0.0
) -> xr.DataArray:
    """What flankers add to the response to a target, as a share of it.

    This is ``(together - flankers) / target - 1``, from the responses of the same units to both,
    to the target alone, and to the flankers alone. It is 0 for any linear system, also where the
    flankers reach into the receptive field, and negative for suppression.
    """
    together, target, flankers = _aligned(*map(xr.DataArray, (together, target, flankers)))
    if (target <= 0).any():
        raise RatesimError(
            "The target alone gets no positive response, so facilitation has no scale. "
            "Raise its amplitude, or average over trials first."
        )
    return (together - flankers) / target - 1


def detectability(
    present: xr.DataArray, absent: xr.DataArray, dim: str = "trial", *, confidence: float = 0.95
) -> xr.Dataset:
    """How well an observer does who picks, of two images, the one with the larger response.

    Parameters
    ----------
    present, absent
        A response, such as a population's summed activity, to each pair of images along `dim`.

    Returns
    -------
    ``correct``
        The share of right choices. A tie counts half.
    ``d_prime``, ``low``, ``high``
        The mean difference over its standard deviation, with the exact interval for Gaussian
        differences. For those, ``correct`` tends to the normal distribution function of it.
    """
    for responses in (present, absent):
        require_dims(responses, [dim], "the responses")
    require_confidence(confidence)
    present, absent = _aligned(present, absent)
    count = present.sizes[dim]
    if count < 2:
        raise RatesimError(f"Detectability needs at least 2 pairs along '{dim}'.")
    difference = present.astype(float) - absent
    mean, spread = difference.mean(dim, skipna=False), difference.std(dim, ddof=1, skipna=False)
    d_prime = (mean / spread).where(mean != 0, 0.0)

    def bound(d: float, share: float) -> float:
        """The d' at which a t as low as the observed one has the probability `share`."""
        if not np.isfinite(d):
            return d
        t, reach = d * count**0.5, 10 / count**0.5 + 5 * abs(d)
        return optimize.brentq(
            lambda true: (
                np.nan_to_num(stats.nct.cdf(t, count - 1, true * count**0.5), nan=float(true < d))
                - share
            ),
            d - reach,
            d + reach,
        )

    low, high = (
        xr.apply_ufunc(bound, d_prime, share, vectorize=True)
        for share in ((1 + confidence) / 2, (1 - confidence) / 2)
    )
    correct = ((1 + np.sign(difference)) / 2).mean(dim, skipna=False)
    result = xr.Dataset({"correct": correct, "d_prime": d_prime, "low": low, "high": high})
    return result.drop_attrs().assign_attrs(confidence=confidence, n=count)


def _aligned(*arrays: xr.DataArray) -> tuple[xr.DataArray, ...]:
    try:
        return xr.align(*arrays, join="exact")
    except ValueError as error:
        raise RatesimError(f"The arrays do not have the same sizes and labels: {error}") from None
