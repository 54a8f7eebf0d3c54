"""Turns graphs into C++ and Triton source. Each renderer's support files lie beside it."""
