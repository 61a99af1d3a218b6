"""Networks that denoise, and `Denoiser`, which holds one with its weights."""
