"""Tables and series: feature selection, preprocessing and targets."""
