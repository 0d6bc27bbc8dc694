"""Record the reference implementations' features for the test images in source_features.npz.

This script requires torch, timm and transformers. The tests do not.
"""

from pathlib import Path

import numpy as np

REFERENCE_FILE = Path(__file__).with_suffix(".npz")

# The default size, and one that is odd at several strides and not a multiple of the patch size.
SIZES = (224, 75)


def build_test_images(size):
    """Two asymmetric RGB sinusoid patterns, from low to high spatial frequency."""
    rows, columns, channels = np.indices((size, size, 3))
    waves = [
        np.sin(rows * columns / period + (1 + channels) * rows / 9 + columns / 23)
        for period in (170, 2900)
    ]
    return (127.5 + 127.5 * np.stack(waves)).astype(np.float32)


def record_features():
    import timm
    import torch
    import transformers

    mobilenet = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=0)
    dinov2 = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False)
    mean, std = (torch.tensor(mobilenet.pretrained_cfg[key]) for key in ("mean", "std"))
    features = {}
    with torch.no_grad():
        for size in SIZES:
            x = ((torch.from_numpy(build_test_images(size)) / 255 - mean) / std).permute(0, 3, 1, 2)
            tokens = dinov2.eval()(x).last_hidden_state
            features[f"dinov2-small {size}"] = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
            features[f"mobilenet-v3 {size}"] = mobilenet.eval()(x)
    np.savez(REFERENCE_FILE, **features)


if __name__ == "__main__":
    record_features()
