"""Transparency-log primitives: RFC 6962 and C2SP. No I/O, and nothing about agents."""
