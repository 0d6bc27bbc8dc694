"""Convolution gradients that skip the zeros upstream of max pooling."""
