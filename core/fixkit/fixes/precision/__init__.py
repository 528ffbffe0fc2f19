"""Upcasts trainable fp16 weights to fp32, and watches for bf16 rounding and fp16 overflow."""
