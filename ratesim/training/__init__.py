"""Networks as differentiable torch functions. torch is imported only when one is made."""
