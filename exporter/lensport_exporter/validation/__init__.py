"""Hold a bundle, run by the real runtime, against PyTorch."""
