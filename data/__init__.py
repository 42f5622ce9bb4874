"""Simulators, downloads and file readers."""
