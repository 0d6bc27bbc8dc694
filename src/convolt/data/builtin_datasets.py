"""The data sets that are addressed by name."""

from pathlib import Path

SAMPLE_NAME = "sample"
SAMPLE_PATH = Path(__file__).parent / "sample" / "fashion-mnist.npz"
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The class names of each data set that `keras.datasets` downloads.
DOWNLOADED_DATASETS = {"mnist": None, "fashion-mnist": FASHION_CLASSES}
