"""Compressing a language model one block at a time: to a budget of bits, by rank, or to int8."""
