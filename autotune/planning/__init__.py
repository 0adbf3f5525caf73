"""From a model and the way that it is served, to the problems that will be asked for and what is left out."""
