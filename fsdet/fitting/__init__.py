"""`fit`: training a detector for custom classes on a few labelled images."""
