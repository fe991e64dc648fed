"""How far to trust fitted parameters: standard errors, their table, and confidence intervals."""
