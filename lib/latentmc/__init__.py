"""Inference with missing data: the library of the book *Missing Information*."""

from latentmc import datasets
from latentmc.algorithms.em import em
from latentmc.algorithms.em_path import em_path
from latentmc.algorithms.fit import fit
from latentmc.algorithms.gibbs import gibbs
from latentmc.algorithms.mcem import Ascent, BoothHobert, Fixed, mcem
from latentmc.algorithms.online_em import online_em
from latentmc.algorithms.profile import profile_interval
from latentmc.algorithms.saem import Automatic, Power, saem
from latentmc.algorithms.search import search
from latentmc.algorithms.squarem import squarem
from latentmc.checks import Checks, check_model
from latentmc.core.chains import Chains
from latentmc.core.likelihood_ratio import LikelihoodRatioTest, compare_fits
from latentmc.core.protocols import ExactModel, GibbsModel, LatentModel, Proposal
from latentmc.core.results import ConvergenceWarning, Effects, Fit, Phases, Trace
from latentmc.core.space import Space
from latentmc.models.haplotypes.model import Haplotypes
from latentmc.models.mixed.glmm.model import GLMM
from latentmc.models.mixed.grouped import GroupedGLMM
from latentmc.models.mixed.prediction import Prediction
from latentmc.models.mixed.residuals import Residuals, simulate_residuals
from latentmc.models.mixed.spatial import SpatialGLMM
from latentmc.models.mixtures.model import CurveMixture, NormalMixture
from latentmc.models.two_locus.bounds import (
    Bound,
    DriftBound,
    MultistepBound,
    drift_bound,
    minorization,
)
from latentmc.models.two_locus.exact_chain import ExactChain, exact_tv
from latentmc.models.two_locus.genetics import (
    Disequilibrium,
    genotype_probabilities,
    linkage_disequilibrium,
)
from latentmc.models.two_locus.model import TwoLocus
from latentmc.models.two_locus.posterior import Posterior, exact_posterior
from latentmc.sampling.sample import Estimate, Sample
from latentmc.solver.rules import Rule, Step, Tools
from latentmc.theory.information import (
    complete_information,
    information,
    missing_information,
    rate_matrix,
    score,
    standard_errors,
)
from latentmc.theory.large_sample import Autoregression, ar1_limit
from latentmc.theory.monte_carlo_information import SampledShape

__all__ = [
    "GLMM",
    "Ascent",
    "Automatic",
    "Autoregression",
    "BoothHobert",
    "Bound",
    "Chains",
    "Checks",
    "ConvergenceWarning",
    "CurveMixture",
    "Disequilibrium",
    "DriftBound",
    "Effects",
    "Estimate",
    "ExactChain",
    "ExactModel",
    "Fit",
    "Fixed",
    "GibbsModel",
    "GroupedGLMM",
    "Haplotypes",
    "LatentModel",
    "LikelihoodRatioTest",
    "MultistepBound",
    "NormalMixture",
    "Phases",
    "Posterior",
    "Power",
    "Prediction",
    "Proposal",
    "Residuals",
    "Rule",
    "Sample",
    "SampledShape",
    "Space",
    "SpatialGLMM",
    "Step",
    "Tools",
    "Trace",
    "TwoLocus",
    "ar1_limit",
    "check_model",
    "compare_fits",
    "complete_information",
    "datasets",
    "drift_bound",
    "em",
    "em_path",
    "exact_posterior",
    "exact_tv",
    "fit",
    "genotype_probabilities",
    "gibbs",
    "information",
    "linkage_disequilibrium",
    "mcem",
    "minorization",
    "missing_information",
    "online_em",
    "profile_interval",
    "rate_matrix",
    "saem",
    "score",
    "search",
    "simulate_residuals",
    "squarem",
    "standard_errors",
]
