"""lensport."""
