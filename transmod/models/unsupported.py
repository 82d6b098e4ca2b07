"""The names of statsmodels' ``Logit`` and its results that have no counterpart here, and what to use."""

_FOR_INDEPENDENT_ROWS = "It is for models whose rows are independent."
_ADVICE = {
    "cdf": "Use predict().",
    "pdf": "Use loglikeobs().",
    "cov_params_func_l1": "There is no L1 penalty.",
    "fit_regularized": "For finite estimates under separation, use fit(penalty='firth').",
    "family": "See options['family'].",
    "get_distribution": "Use predict() or simulate().",
    "get_influence": "Use model.score_obs() for the influence of each group.",
    "hessian_factor": _FOR_INDEPENDENT_ROWS,
    "score_factor": _FOR_INDEPENDENT_ROWS,
    "im_ratio": "Compare the errors of fit() with those of fit(cov_type='cluster').",
    "link": "See options['link'] of a MarkovLogit. Hidden moves are always multinomial logits.",
    "pred_table": "Use decode() or state_probs().",
    "raise_on_perfect_prediction": "A fit reports the infinite coefficients instead.",
    "resid_dev": "Use pseudo_residuals().",
    "resid_deviance": "Use pseudo_residuals().",
    "resid_generalized": "Use pseudo_residuals().",
    "resid_pearson": "Use pseudo_residuals().",
    "resid_response": "Use pseudo_residuals().",
    "score_test": "Use compare_lr_test() or wald_test().",
    "set_null_options": "Fit the null model yourself, and use compare_lr_test().",
}


class UnsupportedError(AttributeError, ValueError):
    """``hasattr`` finds no such name, and a caller who uses it is told why."""


def missing_attribute(owner: object, name: str) -> AttributeError:
    if name in _ADVICE:
        return UnsupportedError(f"transmod's {type(owner).__name__} has no {name}. {_ADVICE[name]}")
    return AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
