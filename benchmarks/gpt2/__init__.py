"""GPT-2, beside transformers."""
