"""Predicting a layout's time, memory and traffic from a config, and choosing by them."""
