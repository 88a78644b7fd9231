"""Events to records: pairing, lineage, handoffs and gaps. Every source ends here."""
