"""Recognizes the names that published copies of WDBC give to its columns."""

from collections.abc import Sequence

# Keyed by the spelling in bundles. All names are normalized.
_MEASUREMENTS = {
    **{name: (name,) for name in ("radius", "texture", "area", "concavity", "symmetry")},
    "perimeter": ("perimeter", "perim", "peri"),
    "smoothness": ("smoothness", "smooth"),
    "compactness": ("compactness", "compact"),
    "concavepoints": (
        *("concavepoints", "concavepoint", "concavepts", "concavitypoints", "nconcave"),
        *("numberofconcavepoints", "concave", "points"),
    ),
    "fractaldimension": (
        *("fractaldimension", "fractaldimensions", "fractaldim", "fracdim", "fractal"),
        *("dimension", "fd"),
    ),
}
_STATISTICS = {
    **dict.fromkeys(("mean", "average", "avg", "ave", "m", "1"), "mean"),
    **dict.fromkeys(("se", "error", "err", "standarderror", "stderror", "stderr", "ste"), "se"),
    **dict.fromkeys(("sderror", "sd", "std", "stdev", "stddev", "standarddeviation", "2"), "se"),
    **dict.fromkeys(("worst", "largest", "largestworst", "extreme", "max", "w", "3"), "worst"),
    "": "",
}
_PREFIXES = ("x", "features", "feature", "data", "cell", "nuclear", "nucleus", "nuclei")


def respell_wdbc_keys(keys: Sequence[str]) -> list[str]:
    """Return `keys`, with each WDBC column in the form "radiusmean", "radiusse" or "radiusworst".

    A measurement without a statistic is the mean only next to its two other statistics.
    """
    pairs = [_parse_key(key) for key in keys]
    respelled = []
    for key, pair in zip(keys, pairs, strict=True):
        if pair and not pair[1]:
            statistics = {other[1] for other in pairs if other and other[0] == pair[0]}
            pair = (pair[0], "mean") if statistics == {"", "se", "worst"} else None
        respelled.append("".join(pair) if pair else key)
    return respelled


def _parse_key(key: str) -> tuple[str, str] | None:
    """Return the measurement and the statistic that `key` consists of, in either order."""
    for measurement, spellings in _MEASUREMENTS.items():
        for spelling in spellings:
            if spelling in key:
                before, _, after = key.partition(spelling)
                for prefix in _PREFIXES:
                    before = before.removeprefix(prefix)
                statistic = _STATISTICS.get(before.removesuffix("of") + after)
                if statistic is not None:
                    return measurement, statistic
    return None
