"""Turns mods into typed expression graphs, analyses those, and renders them for the back ends."""
