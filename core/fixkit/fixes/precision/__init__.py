"""fp32 for the fp16 parameters that are trained."""
