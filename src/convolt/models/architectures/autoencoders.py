"""Networks that reconstruct their input. `embed` writes the output of the layer named "code".

None ends in a sigmoid: on dark images it can saturate at 0, where its gradient vanishes.
"""

import keras
from keras import layers


def build_autoencoder(input_shape: tuple[int, ...], latent: int) -> keras.Model:
    """Encodes an image or a table row as a latent vector, and reconstructs it."""
    height, width, channels = input_shape
    model = keras.Sequential([keras.Input(input_shape), layers.Rescaling(1 / 255)])
    filter_counts: list[int] = []
    while not filter_counts or min(height, width) > 8:
        filter_counts.append(min(32 * 2 ** len(filter_counts), 64))
        height, width = (height + 1) // 2, (width + 1) // 2
        model.add(layers.Conv2D(filter_counts[-1], 3, padding="same", activation="relu"))
        model.add(layers.MaxPooling2D(padding="same"))
    model.add(layers.Flatten())
    model.add(layers.Dense(256, activation="gelu"))
    model.add(layers.Dense(latent, name="code"))
    model.add(layers.Dense(256, activation="gelu"))
    model.add(layers.Dense(height * width * 32, activation="relu"))
    model.add(layers.Reshape((height, width, 32)))
    for _ in filter_counts[1:]:
        model.add(layers.Conv2DTranspose(32, 3, strides=2, padding="same", activation="relu"))
    model.add(layers.Conv2DTranspose(channels, 4, strides=2, padding="same"))
    # Pooling rounds odd sizes up, so the output can be larger than the input.
    rows, columns = (model.output_shape[axis + 1] - input_shape[axis] for axis in (0, 1))
    if rows or columns:
        model.add(layers.Cropping2D(((0, rows), (0, columns))))
    model.add(layers.Rescaling(255))
    return model


def build_denoiser(input_shape: tuple[int, ...], latent: int) -> keras.Model:
    """Removes noise from an image or a table row."""
    image = keras.Input(input_shape)
    maps = layers.Rescaling(1 / 255)(image)
    # A small U-Net: skip connections keep detail, and the bottleneck has a large receptive field.
    skip_connections = []
    for filters in (16, 32):
        maps = layers.Conv2D(filters, 3, padding="same", activation="relu")(maps)
        skip_connections.append(maps)
        maps = layers.MaxPooling2D(padding="same")(maps)
    maps = layers.Conv2D(64, 3, padding="same", activation="relu")(maps)
    maps = layers.Conv2D(latent, 3, padding="same", activation="relu", name="code")(maps)
    for skip in reversed(skip_connections):
        filters = skip.shape[-1]
        maps = layers.Conv2DTranspose(filters, 2, strides=2, activation="relu")(maps)
        rows, columns = (maps.shape[axis] - skip.shape[axis] for axis in (1, 2))
        if rows or columns:
            maps = layers.Cropping2D(((0, rows), (0, columns)))(maps)
        maps = layers.Add()([maps, skip])
        maps = layers.Conv2D(16, 3, padding="same", activation="relu")(maps)
    restored = layers.Conv2D(input_shape[-1], 1)(maps)
    return keras.Model(image, layers.Rescaling(255)(restored))


def build_dense_autoencoder(input_shape: tuple[int, ...], latent: int) -> keras.Model:
    """The autoencoder and denoiser for tables and sequences. It takes standardized values."""
    model = keras.Sequential([keras.Input(input_shape), layers.Flatten()])
    feature_count = model.output_shape[-1]
    model.add(layers.Dense(128, activation="gelu"))
    model.add(layers.Dense(latent, name="code"))
    model.add(layers.Dense(128, activation="gelu"))
    model.add(layers.Dense(feature_count))
    model.add(layers.Reshape(input_shape))
    return model
