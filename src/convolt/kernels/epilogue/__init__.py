"""The operations fused after a convolution: bias, scale, activation, dropout and pooling."""
