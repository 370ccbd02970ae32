"""Channel models, regressors and their estimators."""
