"""Every setting, its checks, and the presets that fill them."""
