"""The models and the mathematics that they share."""
