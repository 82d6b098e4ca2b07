"""Emission families for ``HMMPooled``. Subclass ``Family`` to add one."""

from transmod.families.base import Family
from transmod.families.categorical import Categorical
from transmod.families.censored import CensoredGaussian
from transmod.families.circular import VonMises, WrappedCauchy
from transmod.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from transmod.families.multivariate import MultivariateGaussian
from transmod.families.multivariate_t import MultivariateT
from transmod.families.ordinal import Ordinal
from transmod.families.positive import Beta, Gamma, Lognormal, Weibull
from transmod.families.real import Gaussian, StudentT
from transmod.families.zero_inflated import ZeroInflatedGamma, ZeroInflatedPoisson

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "CensoredGaussian",
    "Family",
    "Gamma",
    "Gaussian",
    "Lognormal",
    "MultivariateGaussian",
    "MultivariateT",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
    "VonMises",
    "Weibull",
    "WrappedCauchy",
    "ZeroInflatedGamma",
    "ZeroInflatedPoisson",
]

BY_NAME: dict[str, type[Family]] = {
    globals()[name].name: globals()[name] for name in __all__ if name != "Family"
}
