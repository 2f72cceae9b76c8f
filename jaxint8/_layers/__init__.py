"""Layer kinds, their Flax adapters, and how they are put into a model."""
