"""The two sides of c2sp.org/tlog-witness: collecting cosignatures, and being a witness."""
