"""Evidence that is handed to someone else: dossiers, selections, proofs and reports."""
