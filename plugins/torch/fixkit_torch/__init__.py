"""fixkit for training loops written in plain PyTorch."""
