"""The book's data. ``NOTICE.md``, beside the files, gives each source and its licence."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from latentmc.core.protocols import Array
from latentmc.core.validation import check_choice
from latentmc.models.mixed.grouped import GroupedGLMM
from latentmc.models.mixed.spatial import SpatialGLMM

_TABLES = ("cbpp", "epil", "guimmun", "theoph", "toenail", "verbagg")


@dataclass(frozen=True, eq=False)
class Genotypes:
    """SNP genotypes of a sample of people. See Chapter 1.

    Attributes:
        dosages: Copies of allele 1, of shape ``(subjects, snps)``; NaN for a missing call.
        subjects: The name of each row.
        snps: The name of each column.
        positions: Each SNP's position on the chromosome, in base pairs.
        alleles: Each SNP's two bases, such as ``"A/G"``.

    Example:
        >>> lmc.datasets.hapmap().pair("rs5746887", "rs2190742").shape
        (60, 2)
    """

    dosages: Array
    subjects: tuple[str, ...]
    snps: tuple[str, ...]
    positions: NDArray[np.int_]
    alleles: tuple[str, ...]

    def pair(self, first: str, second: str) -> NDArray[np.int_]:
        """The ``(n, 2)`` genotypes at two SNPs, for the subjects with both calls."""
        for snp in (first, second):
            if snp not in self.snps:
                raise ValueError(f"there is no SNP named {snp!r}; .snps lists the names")
        pairs = self.dosages[:, [self.snps.index(first), self.snps.index(second)]]
        return pairs[~np.isnan(pairs).any(axis=1)].astype(int)

    def tables(self) -> NDArray[np.int_]:
        """The 3×3 table of every pair of SNPs, of shape ``(snps, snps, 3, 3)``."""
        has_dosage = (self.dosages[..., None] == np.arange(3)).astype(int)
        return np.einsum("sia,sjb->ijab", has_dosage, has_dosage)


def hapmap(population: Literal["CEU", "YRI"] = "CEU", *, children: bool = False) -> Genotypes:
    """100 consecutive SNPs on chromosome 22, from the International HapMap Project. See Chapter 1.

    Args:
        population: ``"CEU"`` (Utah) or ``"YRI"`` (Yoruba in Ibadan). Each has 30 trios.
        children: Whether to add the 30 children to the 60 parents. They carry copies of
            their parents' haplotypes, so the rows are then not independent.

    Returns:
        The `Genotypes`.

    Example:
        >>> lmc.datasets.hapmap("YRI").dosages.shape
        (60, 100)
    """
    if population not in ("CEU", "YRI"):
        raise ValueError(f"population must be 'CEU' or 'YRI', not {population!r}")
    snps = _read_rows("hapmap_snps.csv")
    names = tuple(snp["snp"] for snp in snps)
    people = [
        row
        for row in _read_rows("hapmap_genotypes.csv")
        if row["population"] == population and (children or row["role"] == "parent")
    ]
    return Genotypes(
        dosages=np.array([[float(row[name] or "nan") for name in names] for row in people]),
        subjects=tuple(row["subject"] for row in people),
        snps=names,
        positions=np.array([int(snp["position"]) for snp in snps]),
        alleles=tuple(snp["alleles"] for snp in snps),
    )


def hasselblad() -> NDArray[np.int_]:
    """Daily counts of death notices (Hasselblad, 1969). See Chapter 3.

    Returns:
        The numbers of days, out of 1,096, with 0, 1, ..., 9 notices.

    Example:
        >>> lmc.datasets.hasselblad()[:3]
        array([162, 267, 271])
    """
    return np.array([int(row["days"]) for row in _read_rows("hasselblad.csv")])


@dataclass(frozen=True, eq=False)
class GroupedData:
    """A study with repeated measurements, as arguments for `GroupedGLMM`. See Chapter 8.

    Attributes:
        y: The responses.
        X: The covariates, with the intercept if there is one.
        names: The name of each column of ``X``.
        groups: Each row's group, numbered from 0.
        trials: The binomial trials, or None.
        family: ``"binomial"`` or ``"poisson"``.

    Example:
        >>> lmc.datasets.cbpp().model().names[0]
        'intercept'
    """

    y: Array
    X: Array
    names: tuple[str, ...]
    groups: NDArray[np.intp]
    trials: Array | None = None
    family: str = "binomial"

    def model(self) -> GroupedGLMM:
        """The mixed model with all these covariates."""
        return GroupedGLMM(
            self.y, self.X, self.groups, trials=self.trials, family=self.family, names=self.names
        )


def toenail() -> GroupedData:
    """Nail infections, at 1,908 visits by 294 patients. See Chapter 8.

    Returns:
        `GroupedData` on whether the infection was moderate or severe.

    Example:
        >>> lmc.datasets.toenail().X.shape
        (1908, 4)
    """
    data = _read_columns("toenail.csv")
    drug, month = data["terbinafine"], data["month"]
    terms = {"terbinafine": drug, "month": month, "terbinafine:month": drug * month}
    return _build_grouped_data(data["severe"], terms, data["patient"])


def cbpp() -> GroupedData:
    """New cases of bovine pleuropneumonia in 15 herds, over four periods. See Chapter 8.

    Returns:
        Binomial `GroupedData`, whose trials are the sizes of the herds.

    Example:
        >>> lmc.datasets.cbpp().X.shape
        (56, 4)
    """
    data = _read_columns("cbpp.csv")
    terms = {f"period {period}": data["period"] == period for period in (2, 3, 4)}
    return _build_grouped_data(data["cases"], terms, data["herd"], trials=data["size"])


def epil() -> GroupedData:
    """Seizures of 59 people with epilepsy, in four fortnights. See Chapter 9.

    Returns:
        Poisson `GroupedData`, in which both logarithms are centred.

    Example:
        >>> lmc.datasets.epil().X.shape
        (236, 6)
    """
    data = _read_columns("epil.csv")
    log_baseline, log_age = (x - x.mean() for x in np.log([data["baseline"], data["age"]]))
    terms = {
        "log baseline": log_baseline,
        "progabide": data["progabide"],
        "log age": log_age,
        "period 4": data["period"] == 4,
        "log baseline:progabide": log_baseline * data["progabide"],
    }
    return _build_grouped_data(data["seizures"], terms, data["patient"], family="poisson")


def logit_normal() -> GroupedData:
    """Simulated binary responses, on Booth and Hobert's (1999) design. See Chapter 8.

    Returns:
        `GroupedData` with 10 groups of 15, and no intercept.

    Example:
        >>> lmc.datasets.logit_normal().X.shape
        (150, 1)
    """
    data = _read_columns("logit_normal.csv")
    return GroupedData(data["y"], data["j"][:, None] / 15, ("beta",), data["group"].astype(int) - 1)


@dataclass(frozen=True, eq=False)
class SpatialData:
    """Counts at sites, as arguments for `SpatialGLMM`. See Chapter 13.

    Attributes:
        coords: Planar coordinates, of shape ``(rows, 2)``.
        offset: A known term of the linear predictor, or None.

    The other attributes are those of `GroupedData`.

    Example:
        >>> lmc.datasets.purchases().model().names[:2]
        ('b0', 'b1')
    """

    y: Array
    X: Array
    names: tuple[str, ...]
    coords: Array
    trials: Array | None = None
    family: str = "binomial"
    offset: Array | None = None

    def model(self) -> SpatialGLMM:
        """The spatial model with all these covariates."""
        return SpatialGLMM(**vars(self))


def purchases() -> SpatialData:
    """Simulated orders at 16 sites. See Chapter 13.

    Returns:
        `SpatialData` on how many of ``trials`` were for a PDF and not for print.

    Example:
        >>> lmc.datasets.purchases().coords.shape
        (16, 2)
    """
    data = _read_columns("spatial16.csv")
    X, coords = np.column_stack([np.ones(16), data["x"]]), [data["east"], data["north"]]
    return SpatialData(data["successes"], X, ("b0", "b1"), np.transpose(coords), data["trials"])


def north_carolina() -> dict[str, NDArray[Any]]:
    """Births and sudden infant deaths in 100 counties, 1974–78. See Chapter 13.

    Returns:
        The columns for a data frame.

    Example:
        >>> lmc.datasets.north_carolina()["deaths"].shape
        (100,)
    """
    counties = np.array([row["county"] for row in _read_rows("nc_sids.csv")])
    return {"county": counties} | _read_columns("nc_sids.csv", skip="county")


def galaxies() -> Array:
    """The velocities of 82 galaxies. See Chapter 15.

    Returns:
        The velocities, in thousands of kilometres a second.

    Example:
        >>> lmc.datasets.galaxies().shape
        (82,)
    """
    return _read_columns("galaxies.csv")["velocity"] / 1000


def flight_delays() -> Array:
    """The departure delays of 5,000 flights from New York in 2013. See Chapter 15.

    Returns:
        The delays, in whole minutes.

    Example:
        >>> lmc.datasets.flight_delays().shape
        (5000,)
    """
    return _read_columns("flight_delays.csv")["minutes"]


def daily_delays() -> tuple[list[Array], list[Array]]:
    """Flight delays by the hour, on each day of 2013. See Chapter 15.

    Returns:
        Two lists by day: the hours with ten or more departures, and their mean delays.

    Example:
        >>> list(map(len, lmc.datasets.daily_delays()))
        [365, 365]
    """
    days = [
        [(float(hour), float(delay)) for hour, delay in row.items() if hour.isdigit() and delay]
        for row in _read_rows("daily_delays.csv")
    ]
    hours, delays = zip(*(np.transpose(day) for day in days), strict=True)
    return list(hours), list(delays)


def motorettes() -> dict[str, Array]:
    """A life test of 40 electric motors. See Chapter 16.

    Returns:
        The columns "celsius", "hours", and "failed" as 1 or 0.

    Example:
        >>> int(lmc.datasets.motorettes()["failed"].sum())
        17
    """
    return _read_columns("motors.csv")


def load_table(name: str) -> dict[str, NDArray[Any]]:
    """A study with grouped rows, as the columns of a data frame. See Chapter 17.

    Args:
        name: ``"cbpp"``, ``"epil"``, ``"guimmun"``, ``"theoph"``, ``"toenail"`` or ``"verbagg"``.
            The Data appendix describes their columns.

    Returns:
        The columns, by name.

    Example:
        >>> list(lmc.datasets.load_table("toenail"))
        ['patient', 'severe', 'terbinafine', 'month']
    """
    rows = _read_rows(f"{check_choice(name, 'name', _TABLES)}.csv")
    if name == "verbagg":
        rows = [_describe_answer(row, item) for item in list(rows[0])[3:] for row in rows]
    return {key: _parse_column([row[key] for row in rows]) for key in rows[0]}


def _describe_answer(person: dict[str, str], item: str) -> dict[str, str]:
    """An item's name, such as S3WantCurse, gives its situation, its mode and its behaviour."""
    return {
        **{key: person[key] for key in ("id", "Gender", "Anger")},
        "item": item,
        "situ": "other" if item[1] in "12" else "self",
        "mode": item[2:-5].lower(),
        "btype": item[-5:].lower(),
        "yes": person[item],
    }


def _parse_column(cells: list[str]) -> NDArray[Any]:
    for kind in (int, float):
        with suppress(ValueError):
            return np.array(list(map(kind, cells)))
    return np.array(cells)


def _build_grouped_data(
    y: Array, terms: dict[str, Any], labels: Array, **options: Any
) -> GroupedData:
    X = np.column_stack([np.ones_like(y), *terms.values()])
    return GroupedData(y, X, ("intercept", *terms), np.unique_inverse(labels)[1], **options)


def _read_columns(file_name: str, skip: str = "") -> dict[str, Array]:
    rows = _read_rows(file_name)
    return {key: np.array([float(row[key]) for row in rows]) for key in rows[0] if key != skip}


def _read_rows(file_name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((files(__name__) / file_name).read_text("utf-8").splitlines()))
