"""Built-in architectures, pretrained backbones, and the loading and wrapping of models."""
