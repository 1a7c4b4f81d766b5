"""What FusedMuon is made of."""
