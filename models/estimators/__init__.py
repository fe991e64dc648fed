"""The estimators, which are exported by `models`. Only this folder imports scikit-learn."""
