"""Inference over a data set, the metrics computed from it, and the files of its predictions."""
