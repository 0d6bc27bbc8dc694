"""Recurrent layers: the loop over time steps and the cell."""
