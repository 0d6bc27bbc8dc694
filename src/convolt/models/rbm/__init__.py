"""The restricted Boltzmann machine: its distribution, training and scikit-learn estimator.

Pickled estimators store the module paths, names and attributes of `RBM`, `Coding`, `Units`, `State`
and `Weights`, so those cannot be renamed.
"""
