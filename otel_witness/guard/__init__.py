"""Judges a call before it runs, with rules, a model or a person, and attests the verdict."""
