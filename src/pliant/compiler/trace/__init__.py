"""Runs mods on symbols, and records what they do on a tape."""
