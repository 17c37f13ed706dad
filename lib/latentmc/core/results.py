"""What a maximiser returns."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from html import escape
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr, ndtri

from latentmc.core.protocols import Array
from latentmc.core.space import Space, list_basis_indexes

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["converged", "boundary", "no_maximum", "stopped"]
SHOWN_ROWS = 20


class ConvergenceWarning(UserWarning):
    """A run ended without reaching a maximum, or with chains that disagree. See Chapter 2.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=lmc.ConvergenceWarning):
        ...     lmc.em(herds, max_steps=1).status
        'stopped'
    """


def format_to_precision(value: float, error: float) -> str:
    """Write ``value`` with four digits, or more if it takes more to show two of its ``error``."""
    digits = 4
    if 0 < error < abs(value) < np.inf:
        digits = int(np.clip(2 + np.floor(np.log10(abs(value))) - np.floor(np.log10(error)), 4, 15))
    return f"{value:#.{digits}g}".rstrip(".")


class _ReadOnlyArrays:
    """Makes the array fields of a frozen dataclass read-only."""

    def __post_init__(self) -> None:
        for item in fields(self):  # type: ignore[arg-type]
            if isinstance(value := getattr(self, item.name), np.ndarray):
                view = value.view()  # the caller's own array stays writeable
                view.setflags(write=False)
                object.__setattr__(self, item.name, view)


class Report(_ReadOnlyArrays, ABC):
    """A result that prints as a table, in a terminal and in a notebook."""

    @abstractmethod
    def _build_table(self) -> list[list[str]]:
        """The header, and then a row for each parameter."""

    @abstractmethod
    def _build_footer(self) -> list[str]:
        """The lines under the table."""

    def __repr__(self) -> str:
        table = self._build_table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table
        ]
        return "\n".join(lines + self._build_footer())

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: list[str]) -> str:
            opening = f'<{tag} style="padding:0.1em 0.7em;text-align:right">'
            return "<tr>" + "".join(f"{opening}{escape(c)}</{tag}>" for c in cells) + "</tr>"

        header, *rows = self._build_table()
        # The two classes keep MathJax from reading a name such as "$a$" as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table style="margin:0.5em 0">'
            f"<thead>{format_row('th', header)}</thead>"
            f"<tbody>{''.join(format_row('td', row) for row in rows)}</tbody></table>"
            f"<p>{'<br>'.join(map(escape, self._build_footer()))}</p></div>"
        )


@dataclass(frozen=True, eq=False)
class Trace(_ReadOnlyArrays):
    """The path of a run, with one row for each iteration and the start in row 0. See Chapter 2.

    Attributes:
        theta: The iterates, of shape ``(iterations + 1, p)``.
        loglik: The log-likelihood of each.
        steps: The number of EM steps that led to each. A SQUAREM iteration takes three,
            and a Newton step or a last move to the boundary counts for none.
        sizes: For Monte Carlo methods, the size of the sample that gave each iterate.
        draws: For those, the vectors simulated up to each. Their ``loglik`` is simulated too,
            and is NaN under MCMC.

    Example:
        >>> bool((np.diff(lmc.em(herds).trace.loglik) > -1e-9).all())
        True
    """

    theta: Array
    loglik: Array
    steps: NDArray[np.int_]
    sizes: NDArray[np.int_] | None = None
    draws: NDArray[np.int_] | None = None

    def __len__(self) -> int:
        return len(self.theta)


class EffectLabel(NamedTuple):
    """The label of one effect, in a model that has several for a level or several factors."""

    effect: str
    level: Any

    def __str__(self) -> str:
        return f"{self.effect} = {self.level}"


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Report):
    """Random effects, predicted from the data with the parameter taken as known. See Chapter 8.

    Attributes:
        labels: What each effect belongs to.
        mean: Its conditional mean.
        sd: Its conditional standard deviation.

    Example:
        >>> lmc.fit(herds).predict().mean[:2].round(1)
        array([ 0.6, -0.3])
    """

    labels: tuple[Any, ...]
    mean: Array
    sd: Array

    def as_dict(self) -> dict[str, Any]:
        """The three columns, for ``pandas.DataFrame``."""
        return {"label": list(self.labels), "mean": self.mean, "sd": self.sd}

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame, indexed by the labels."""
        import pandas as pd

        columns = self.as_dict()
        return pd.DataFrame(columns, index=pd.Index(columns.pop("label")), columns=list(columns))

    def _build_table(self) -> list[list[str]]:
        rows = zip(self.labels[:SHOWN_ROWS], self.mean, self.sd, strict=False)
        return [["", "mean", "sd"]] + [[str(x), f"{m:.4f}", f"{s:.4f}"] for x, m, s in rows]

    def _build_footer(self) -> list[str]:
        return _describe_omitted_rows(len(self.labels))


@dataclass(frozen=True, eq=False, repr=False)
class Phases(Report):
    """The pairs of haplotypes that each subject may carry, with the frequencies taken as known.

    See Chapter 14.

    Attributes:
        subject: The subject of each row. A subject's rows are together, the likeliest first.
        first: The name of one haplotype.
        second: The name of the other.
        probability: The probability of that pair, given the subject's calls.

    Example:
        >>> fit = lmc.fit(lmc.Haplotypes.from_dosages([[0, 0], [2, 2], [1, 1]]), rng=1)
        >>> phases = fit.predict()
        >>> phases.first[-1], phases.second[-1]
        ('00', '11')
    """

    subject: NDArray[Any]
    first: NDArray[Any]
    second: NDArray[Any]
    probability: Array

    def as_dict(self) -> dict[str, Any]:
        """The four columns, for ``pandas.DataFrame``."""
        return dict(vars(self))

    def _build_table(self) -> list[list[str]]:
        rows = zip(*(column[:SHOWN_ROWS] for column in vars(self).values()), strict=True)
        return [list(vars(self))] + [[str(subject), a, b, f"{p:.3f}"] for subject, a, b, p in rows]

    def _build_footer(self) -> list[str]:
        return _describe_omitted_rows(len(self.subject))


def _describe_omitted_rows(rows: int) -> list[str]:
    return [f"and {rows - SHOWN_ROWS:,} more"] if rows > SHOWN_ROWS else []


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Report):
    """An estimate, its uncertainty, and how the search for it ended. See Chapter 3.

    Attributes:
        names: The name of each entry of ``theta``.
        theta: The estimate, on the natural scale. It is NaN when there is no maximum.
        cov: The inverse of the observed information, with a row and a column for every
            entry of ``theta``. It is NaN for an entry that is fixed or on the boundary, and all
            NaN where the information is not positive definite.
        mcse: The numerical error in each entry. It is what is left of the optimisation,
            estimated by a Newton step, together with any Monte Carlo error in that step.
        loglik: The log probability of the data as recorded, constants included.
        status: ``"converged"``, ``"boundary"``, ``"no_maximum"`` or ``"stopped"``.
        message: The reason for that status.
        trace: The path of the run.
        space: The parameter space.
        draws: The number of simulated vectors, rejected ones and those for checks included.
        error_cov: The matrix whose diagonal is the square of ``mcse``.
        model: The model, if it can `predict`.
        is_start: Whether the run stopped without leaving its start, so that ``theta`` is no
            estimate, and ``cov`` is NaN.
        observation_count: The sample size, if the model has ``count_observations``.

    Example:
        >>> fit = lmc.fit(herds)
        >>> fit.names[-1], fit.confint()[-1].round(2)
        ('sigma2', array([0.14, 1.25]))
    """

    names: tuple[str, ...]
    theta: Array
    cov: Array
    mcse: Array
    loglik: float
    status: Status
    message: str
    trace: Trace
    space: Space
    draws: int = 0
    error_cov: Array | None = None
    model: Any = None
    is_start: bool = False
    observation_count: float | None = None

    @property
    def se(self) -> Array:
        """The standard errors."""
        return np.sqrt(np.diag(self.cov))

    @property
    def parameter_count(self) -> int:
        """The number of free parameters, including those estimated on the boundary.

        Fixed entries do not count, nor does one entry of each simplex. Nor do the haplotypes that
        `fit` trims, whose number grows exponentially with the loci: a trimmed fit's `aic` and
        `bic` ignore that selection, and are comparable only with those of other trimmed fits.
        """
        return self.space.build_basis().shape[1]

    @property
    def aic(self) -> float:
        """Akaike's information criterion, ``2 * parameter_count - 2 * loglik``."""
        return 2 * self.parameter_count - 2 * self.loglik

    @property
    def bic(self) -> float:
        """Schwarz's criterion, ``log(observation_count) * parameter_count - 2 * loglik``."""
        if self.observation_count is None:
            raise TypeError("bic needs the sample size, from a model with count_observations()")
        return float(np.log(self.observation_count) * self.parameter_count - 2 * self.loglik)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A pandas frame of ``estimate``, ``se``, ``z``, ``p_value``, ``lower`` and ``upper``.

        It is indexed by name, and its intervals are those of `confint`. The Wald test against 0
        is two-sided. It is NaN for variances, probabilities and frequencies, for which 0 is on the
        boundary: use `compare_fits` for those.
        """
        import pandas as pd  # deferred, because it is slow to import

        lower, upper = self.confint(level).T
        z = self.theta / np.where((self.space.kinds == "real") & (self.se > 0), self.se, np.nan)
        columns = {"estimate": self.theta, "se": self.se, "z": z, "p_value": 2 * ndtr(-abs(z))}
        return pd.DataFrame(columns | {"lower": lower, "upper": upper}, index=list(self.names))

    def confint(self, level: float = 0.95) -> Array:
        """Wald intervals, of shape ``(p, 2)``.

        They are formed on the log scale for positive parameters, and on the logit scale for
        probabilities and frequencies.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")
        return self.space.compute_interval(self.theta, ndtri((1 + level) / 2) * self.se)

    def distance(self, theta: ArrayLike) -> Array:
        """How many standard errors ``theta``, of shape ``(..., p)``, is from the estimate.

        This is the measure behind ``accuracy``. It omits fixed and boundary entries.
        """
        if np.shape(theta)[-1:] != self.theta.shape:
            raise ValueError(f"theta must have {len(self.theta)} entries, not {np.shape(theta)}")
        if self.status == "no_maximum" or self.is_start:
            raise ValueError(f"there is no estimate to measure from: {self.message}")
        free = list_basis_indexes(self.space.build_face_basis(np.nan_to_num(self.theta, posinf=0)))
        error = np.asarray(theta)[..., free] - self.theta[free]
        return np.sqrt(np.vecdot(error, error @ np.linalg.inv(self.cov[np.ix_(free, free)])))

    def predict(self, *arguments: Any, **options: Any) -> Any:
        """The model's ``predict`` at the estimate: for a mixed model, its `Effects`.

        A ``predict`` with a keyword-only ``cov`` receives this fit's, unless the caller gives one.
        """
        if self.model is None:
            raise TypeError("this fit's model has no predict()")
        if self.status == "no_maximum" or self.is_start:
            raise ValueError(f"there is no estimate to predict from: {self.message}")
        parameter = inspect.signature(self.model.predict).parameters.get("cov")
        if parameter is not None and parameter.kind is parameter.KEYWORD_ONLY:
            options.setdefault("cov", self.cov)
        return self.model.predict(self.theta, *arguments, **options)

    def _build_table(self) -> list[list[str]]:
        if self.is_start:
            return [
                ["", "start"],
                *([x, f"{v:g}"] for x, v in zip(self.names, self.theta, strict=True)),
            ]
        numbers = np.column_stack([self.theta, self.se, self.confint()])
        table = [["", "estimate", "se", "2.5%", "97.5%"]] + [
            [name, *(format_to_precision(value, row[1]) for value in row)]
            for name, row in zip(self.names, numbers, strict=True)
        ]
        if self.draws:
            for row, cell in zip(table, ["mcse", *(f"{x:#.2g}" for x in self.mcse)], strict=True):
                row.append(cell)
        return table

    def _build_footer(self) -> list[str]:
        cost = f", {self.draws:,} draws" if self.draws else ""
        lines = [f"log-likelihood {self.loglik:.4f}{cost}", f"{self.status}: {self.message}"]
        fixed_names = ", ".join(self.names[index] for index, _ in self.space.fixed)
        return [f"fixed: {fixed_names}", *lines] if fixed_names else lines
