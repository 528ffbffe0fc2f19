"""fixkit for Hugging Face Trainer and Accelerate."""
