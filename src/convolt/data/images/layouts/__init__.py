"""The label and split of each image file, from directories, file names and label tables."""
