"""What every kind of model is: a structure, that structure on data, and a fit of it."""
